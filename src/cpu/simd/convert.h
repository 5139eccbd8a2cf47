// Between tensors' elements, of any floating type and stride, and vectors of the type of arithmetic.
#pragma once

#include "core/integers.h"
#include "cpu/simd/vector.h"
#include "seqkern/tensor.h"

namespace seqkern::cpu::SEQKERN_ISA {

// An element of a boolean mask, which reads as what it adds to a score.
struct MaskBit {
  uint8_t visible;

  SEQKERN_HOST_INLINE operator float() const { return visible != 0 ? 0 : -kInfinity<float>; }
};

// Kept out of line: it is the rare case of every load, and large.
template <class Real, class Stored>
[[gnu::noinline]] Vec<Real> gather(const Stored* source, int64_t stride, int64_t count) {
  Real lanes[kLanes<Real>] = {};
  for (int64_t lane = 0; lane < lesser(count, kLanes<Real>); ++lane) lanes[lane] = source[lane * stride];
  return load(lanes);
}

template <class Real, class Stored>
SEQKERN_HOST_INLINE Vec<Real> load_as(const Stored* source) {
  if constexpr (std::is_same_v<Real, Stored>) {
    return load(source);
  } else if constexpr (std::is_same_v<Real, double>) {
    return gather<Real>(source, 1, kLanes<Real>);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return bits_as<F32>(load_widened(&source->bits) << 16);
  } else if constexpr (std::is_same_v<Stored, MaskBit>) {
    return load_widened(&source->visible) == 0 ? splat(-kInfinity<float>) : F32{};
  } else {
    return load_floats(source);
  }
}

// Reads no more than `count` elements. Lanes past them are zero.
template <class Real, class Stored>
SEQKERN_HOST_INLINE Vec<Real> load_as(const Stored* source, int64_t stride, int64_t count) {
  return stride == 1 && count >= kLanes<Real> ? load_as<Real>(source) : gather<Real>(source, stride, count);
}

// Each number rounded to nearest, ties to even, in the upper half of its word.
SEQKERN_HOST_INLINE U32 round_to_bfloat16(F32 floats) {
  const auto words = bits_as<U32>(floats);
  const U32 rounded = (words + 0x7fff + (words >> 16 & 1)) & 0xffff0000;
  return is_nan(floats) ? splat(0x7fc00000U) : rounded;
}

template <class Stored, class V>
SEQKERN_HOST_INLINE void store_as(Stored* target, V vector) {
  if constexpr (std::is_same_v<Element<V>, Stored>) {
    store(target, vector);
  } else if constexpr (std::is_same_v<Stored, float>) {
    unroll<kLanes<double>>([&](int lane) { target[lane] = static_cast<float>(vector[lane]); });
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    store_narrowed(&target->bits, round_to_bfloat16(vector) >> 16);
  } else {
    store_floats(target, vector);
  }
}

// Calls body(Stored{}) with the C++ type of a floating `dtype` that arithmetic in Real can meet.
template <class Real, class Body>
SEQKERN_HOST_INLINE void with_stored_type(DType dtype, Body body) {
  if (dtype == DType::kF32) {
    body(float{});
  } else if constexpr (std::is_same_v<Real, double>) {
    body(double{});
  } else if (dtype == DType::kBF16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

// The same, for the type of a mask.
template <class Real, class Body>
SEQKERN_HOST_INLINE void with_mask_type(DType dtype, Body body) {
  if (dtype == DType::kBool) {
    body(MaskBit{});
  } else {
    with_stored_type<Real>(dtype, body);
  }
}

// Converts `count` elements, and pads them with zeros to `padded`, a multiple of the lanes.
template <class Real, class Stored>
SEQKERN_HOST_INLINE void read_elements(const Stored* source, int64_t stride, int64_t count, Real* target,
                                       int64_t padded) {
  const int64_t whole = stride == 1 ? round_down(count, kLanes<Real>) : 0;
  int64_t index = 0;
  for (; index < whole; index += kLanes<Real>) store(target + index, load_as<Real>(source + index));
  for (; index < count; index += kLanes<Real>) {
    store(target + index, gather<Real>(source + index * stride, stride, count - index));
  }
  for (; index < padded; index += kLanes<Real>) store(target + index, Vec<Real>{});
}

// Reads `count` channels of a tensor's row, which starts at `source`.
template <class Real, class View>
void read_row(const View& view, const void* source, int64_t count, Real* target, int64_t padded) {
  with_mask_type<Real>(view.dtype, [&]<class Stored>(Stored) {
    read_elements(static_cast<const Stored*>(source), view.channel_stride, count, target, padded);
  });
}

// Converts `count` elements. vector_at(i) gives those from i on, for each multiple i of the lanes.
template <class Real, class Stored, class VectorAt>
SEQKERN_HOST_INLINE void write_elements(Stored* target, int64_t stride, int64_t count, VectorAt& vector_at) {
  const int64_t whole = stride == 1 ? round_down(count, kLanes<Real>) : 0;
  int64_t index = 0;
  for (; index < whole; index += kLanes<Real>) store_as(target + index, vector_at(index));
  for (; index < count; index += kLanes<Real>) {
    Stored lanes[kLanes<Real>];
    store_as(lanes, vector_at(index));
    for (int64_t lane = 0; lane < lesser(count - index, kLanes<Real>); ++lane) {
      target[(index + lane) * stride] = lanes[lane];
    }
  }
}

// Writes `count` channels of a tensor's row.
template <class Real, class View, class VectorAt>
SEQKERN_HOST_INLINE void write_row(const View& view, void* row, int64_t count, VectorAt vector_at) {
  with_stored_type<Real>(view.dtype, [&]<class Stored>(Stored) {
    write_elements<Real>(static_cast<Stored*>(row), view.channel_stride, count, vector_at);
  });
}

}  // namespace seqkern::cpu::SEQKERN_ISA
