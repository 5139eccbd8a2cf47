// A few elements of any of softmax's six types, between memory and registers. The branch on the type vanishes
// where that is a constant.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/half.h"
#include "cuda/pairs.cuh"
#include "seqkern/tensor.h"

namespace seqkern::cuda::softmax {

template <class T, int kWidth>
struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Vector {
  T element[kWidth];

  __device__ __forceinline__ T& operator[](int index) { return element[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return element[index]; }
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// The base-2 logarithm of an element's bytes.
__device__ __forceinline__ int size_bits(DType type) {
  return type == DType::kF64 ? 3 : type == DType::kF32 ? 2 : type >= DType::kF16 ? 1 : 0;
}

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

template <class Visit>
__device__ __forceinline__ void with_type(DType type, Visit visit) {
  if (type == DType::kF32) return visit(float{});
  if (type == DType::kBF16) return visit(BFloat16{});
  if (type == DType::kF16) return visit(Float16{});
  if (type == DType::kF64) return visit(double{});
  if (type == DType::kI8) return visit(int8_t{});
  visit(uint8_t{});
}

template <class Real, class T>
__device__ __forceinline__ Real widen(T value) {
  if constexpr (kIsHalf<T>) {
    return unpack<T>(value.bits).x;
  } else {
    return static_cast<Real>(value);
  }
}

template <class T, class Real>
__device__ __forceinline__ T narrow(Real value) {
  if constexpr (kIsHalf<T>) {
    return bits_as<T>(static_cast<uint16_t>(pack<T>(value, 0)));
  } else if constexpr (std::is_integral_v<T>) {
    constexpr int kLowest = std::is_signed_v<T> ? -128 : 0;
    // From f32 the conversion saturates and makes NaN 0; from f64 NaN needs the test.
    const int whole = sizeof(Real) == 4 ? __float2int_rn(value) : value == value ? __double2int_rn(value) : 0;
    return static_cast<T>(min(max(whole, kLowest), kLowest + 255));
  } else {
    return static_cast<T>(value);
  }
}

template <class Half>
__device__ __forceinline__ uint32_t larger_halves(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <class Real, int kWidth>
struct Vectors {
  using Values = Vector<Real, kWidth>;
  static constexpr unsigned kAll = (1U << kWidth) - 1;

  __device__ __forceinline__ static Values filled(Real value) {
    Values values;
    for (int i = 0; i < kWidth; ++i) values[i] = value;
    return values;
  }

  // Element i stays if bit i of `wanted` is set.
  __device__ __forceinline__ static Values select(unsigned wanted, Values values, Real otherwise) {
    for (int i = 0; i < kWidth; ++i) values[i] = wanted >> i & 1 ? values[i] : otherwise;
    return values;
  }

  __device__ __forceinline__ static bool is_aligned(int64_t address, DType type) {
    return (address & (min(kWidth << size_bits(type), 16) - 1)) == 0;
  }

  __device__ __forceinline__ static Values load(const void* aligned, DType type) {
    Values values;
    with_type(type, [&]<class T>(T) {
      if constexpr (kIsHalf<T>) {
        const auto pairs = *static_cast<const Vector<uint32_t, kWidth / 2>*>(aligned);
        for (int i = 0; i < kWidth; i += 2) {
          const float2 pair = unpack<T>(pairs[i / 2]);
          values[i] = pair.x;
          values[i + 1] = pair.y;
        }
      } else {
        const auto elements = *static_cast<const Vector<T, kWidth>*>(aligned);
        for (int i = 0; i < kWidth; ++i) values[i] = widen<Real>(elements[i]);
      }
    });
    return values;
  }

  __device__ __forceinline__ static void store(void* aligned, DType type, const Values& values) {
    with_type(type, [&]<class T>(T) {
      if constexpr (kIsHalf<T>) {
        Vector<uint32_t, kWidth / 2> pairs;
        for (int i = 0; i < kWidth; i += 2) pairs[i / 2] = pack<T>(values[i], values[i + 1]);
        *static_cast<decltype(pairs)*>(aligned) = pairs;
      } else {
        Vector<T, kWidth> elements;
        for (int i = 0; i < kWidth; ++i) elements[i] = narrow<T>(values[i]);
        *static_cast<decltype(elements)*>(aligned) = elements;
      }
    });
  }

  // The `wanted` elements of those at offset + i * stride. The others are not touched, and read as 0.
  __device__ __forceinline__ static Values gather(const void* data, DType type, int64_t offset,
                                                  int64_t stride, unsigned wanted) {
    const char* first = static_cast<const char*>(data) + (offset << size_bits(type));
    if (is_packed(first, type, stride, wanted)) return load(first, type);
    Values values;
    with_type(type, [&]<class T>(T) {
      const auto* element = reinterpret_cast<const T*>(first);
      T elements[kWidth] = {};
      for (int i = 0; i < kWidth; ++i, element += stride) {
        if (wanted >> i & 1) elements[i] = *element;
      }
      for (int i = 0; i < kWidth; ++i) values[i] = widen<Real>(elements[i]);
    });
    return values;
  }

  __device__ __forceinline__ static void scatter(void* data, DType type, int64_t offset, int64_t stride,
                                                 unsigned wanted, const Values& values) {
    char* first = static_cast<char*>(data) + (offset << size_bits(type));
    if (is_packed(first, type, stride, wanted)) return store(first, type, values);
    with_type(type, [&]<class T>(T) {
      auto* element = reinterpret_cast<T*>(first);
      for (int i = 0; i < kWidth; ++i, element += stride) {
        if (wanted >> i & 1) *element = narrow<T>(values[i]);
      }
    });
  }

 private:
  __device__ __forceinline__ static bool is_packed(const void* first, DType type, int64_t stride,
                                                   unsigned wanted) {
    return stride == 1 && wanted == kAll && is_aligned(reinterpret_cast<int64_t>(first), type);
  }
};

}  // namespace seqkern::cuda::softmax
