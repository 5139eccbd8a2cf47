// From flat indices to offsets, and from sums to results.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/element.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/product.h"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::matmul {

// Operands are float, Float16, BFloat16, or int8_t, which also stands for uint8_t.
template <class T>
using SumOf = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

// Calls visit(T{}) with the operands' type.
template <class Visit>
void with_operand_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kF32: return visit(float{});
    case DType::kF16: return visit(Float16{});
    case DType::kBF16: return visit(BFloat16{});
    default: return visit(int8_t{});
  }
}

// Divides `index` by a size, and returns the remainder.
__device__ __forceinline__ int64_t take_place(int64_t& index, const LoopSize& size) {
  const uint64_t whole = index;
  index = (__umul64hi(whole, size.multiplier) + whole) >> size.shift;
  return whole - index * size.value;
}

__device__ __forceinline__ LoopOffsets operator+(const LoopOffsets& a, const LoopOffsets& b) {
  return {a.x + b.x, a.y + b.y, a.out + b.out, a.scale + b.scale};
}

__device__ __forceinline__ LoopOffsets operator*(const LoopOffsets& a, int64_t times) {
  return {a.x * times, a.y * times, a.out * times, a.scale * times};
}

__device__ __forceinline__ LoopOffsets offsets_in(const MatmulLoops& loops, const LoopNest& nest,
                                                  int64_t index) {
  const int last = nest.last;
  int axis = nest.first;
  if (axis == last) return nest.inner.stride * index;
  LoopOffsets sum = nest.inner.stride * take_place(index, nest.inner.size);
#pragma unroll 1
  for (; axis < last - 1; ++axis)
    sum = sum + loops.outer[axis].stride * take_place(index, loops.outer[axis].size);
  return sum + loops.outer[axis].stride * index;
}

// The conversion rounds to even, and makes NaN 0.
__device__ __forceinline__ uint8_t saturated_byte(float value, bool is_signed) {
  return min(max(__float2int_rn(value), is_signed ? INT8_MIN : 0), is_signed ? INT8_MAX : UINT8_MAX);
}

__device__ __forceinline__ float scale_at(const Results& out, int64_t offset) {
  return out.scales ? out.scales[offset] : out.scale;
}

template <class Sum>
__device__ __forceinline__ void store_sum(const Results& out, const LoopOffsets& at, Sum sum) {
  const float value = static_cast<float>(sum) * scale_at(out, at.scale);
  if (std::is_floating_point_v<Sum> || out.dtype >= DType::kF16) {
    store_element(out.data, out.dtype, at.out, value);
  } else if (out.dtype == DType::kI32) {
    static_cast<int32_t*>(out.data)[at.out] = sum;
  } else {
    static_cast<uint8_t*>(out.data)[at.out] = saturated_byte(value, out.dtype == DType::kI8);
  }
}

template <class T>
__device__ __forceinline__ uint2 narrowed(float4 values) {
  return {pack<T>(values.x, values.y), pack<T>(values.z, values.w)};
}

// The first `count` of four neighbouring columns.
template <class Sum>
__device__ __forceinline__ void store_quad(const Product& product, const LoopOffsets& at,
                                           const Sum (&sums)[kQuad], int count, bool by_vectors) {
  const Results& out = product.out;
  const LoopOffsets& step = product.loops.columns.inner.stride;
  if (!by_vectors || (std::is_integral_v<Sum> && out.dtype < DType::kF16)) {
    Sum rest[kQuad] = {sums[0], sums[1], sums[2], sums[3]};
#pragma unroll 1
    for (int column = 0; column < min(count, kQuad); ++column) {
      store_sum(out, at + step * column, rest[0]);
#pragma unroll
      for (int index = 1; index < kQuad; ++index) rest[index - 1] = rest[index];
    }
    return;
  }
  float4 values{out.scale, out.scale, out.scale, out.scale};
  if (out.scales) {
    const float* scales = out.scales + at.scale;
    values = {scales[0], scales[step.scale], scales[2 * step.scale], scales[3 * step.scale]};
  }
  values = {values.x * sums[0], values.y * sums[1], values.z * sums[2], values.w * sums[3]};
  // A plain assignment may be compiled to one store for each element.
  if (out.dtype == DType::kF32) {
    __stwb(reinterpret_cast<float4*>(static_cast<float*>(out.data) + at.out), values);
  } else {
    __stwb(reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + at.out),
           out.dtype == DType::kF16 ? narrowed<Float16>(values) : narrowed<BFloat16>(values));
  }
}

// Four elements of an operand, as they lie in memory.
template <class T>
struct Quad {
  using Bits =
      std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
  using Vector =
      std::conditional_t<sizeof(T) == 4, uint4, std::conditional_t<sizeof(T) == 2, uint2, uint32_t>>;
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);

  uint32_t words[sizeof(T)];

  // Those from `count` on are zero. The flag spares a test where the reading is known to be by vectors.
  template <bool kByVectors>
  __device__ __forceinline__ static Quad load(const T* first, const QuadReading& reading, int count) {
    Quad quad{};
    if (kByVectors || reading.by_vectors) {
      if (count > 0) quad = bits_as<Quad>(__ldg(reinterpret_cast<const Vector*>(first)));
    } else {
#pragma unroll
      for (int index = 0; index < kQuad; ++index) {
        const auto* element = reinterpret_cast<const Bits*>(first) + index * reading.element_stride;
        quad.words[index / kPerWord] |= (index < count ? __ldg(element) : 0U)
                                        << (index % kPerWord * 8 * sizeof(T));
      }
    }
    return quad;
  }

  __device__ __forceinline__ SumOf<T> at(int index, DType dtype) const {
    const uint32_t word = words[index / kPerWord];
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word);
    } else if constexpr (sizeof(T) == 2) {
      return index % 2 == 0 ? unpack<T>(word).x : unpack<T>(word).y;
    } else {
      return static_cast<int8_t>(word >> 8 * index) & (dtype == DType::kU8 ? UINT8_MAX : -1);
    }
  }
};

}  // namespace seqkern::cuda::matmul
