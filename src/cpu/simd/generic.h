// Every primitive in portable form. All are templates, so that an instruction set's own overloads win.
#pragma once

#include "core/half.h"
#include "core/philox.h"
#include "cpu/simd/types.h"

namespace seqkern::cpu::SEQKERN_ISA {

// a * b + c
template <class V>
SEQKERN_HOST_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// These two give NaN where b is NaN. Where only a is, they may give either.
template <class V>
SEQKERN_HOST_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
SEQKERN_HOST_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

// Whether a comparison holds in any lane.
template <class Mask>
SEQKERN_HOST_INLINE bool any(Mask mask) {
  Element<Mask> all = 0;
  unroll<kLanes<Element<Mask>>>([&](int lane) { all |= mask[lane]; });
  return all != 0;
}

// x as a whole number and a fraction in [-1/2, 1/2].
template <class V>
struct PowerOfTwo {
  V whole;  // In a form that only scale_by understands.
  V fraction;
};

// value * 2^whole
template <class V>
SEQKERN_HOST_INLINE V scale_by(V value, V whole) {
  return value * whole;
}

// One vector's worth of narrow integers.
template <class Narrow>
SEQKERN_HOST_INLINE U32 load_widened(const Narrow* source) {
  Vec<Narrow, kLanes<float>> narrow;
  __builtin_memcpy(&narrow, source, sizeof(narrow));
  return __builtin_convertvector(narrow, U32);
}

template <class Narrow>
SEQKERN_HOST_INLINE void store_narrowed(Narrow* target, U32 words) {
  const auto narrow = __builtin_convertvector(words, Vec<Narrow, kLanes<float>>);
  __builtin_memcpy(target, &narrow, sizeof(narrow));
}

template <class = void>
SEQKERN_HOST_INLINE F32 load_floats(const Float16* source) {
  F32 floats{};
  unroll<kLanes<float>>([&](int lane) { floats[lane] = source[lane]; });
  return floats;
}

template <class = void>
SEQKERN_HOST_INLINE void store_floats(Float16* target, F32 floats) {
  unroll<kLanes<float>>([&](int lane) { target[lane] = Float16(floats[lane]); });
}

template <class Words>
SEQKERN_HOST_INLINE WideProduct<Words> wide_multiply(Words a, uint32_t b) {
  Words high{};
  unroll<kLanes<uint32_t>>([&](int lane) { high[lane] = ScalarWideMultiply{}(a[lane], b).high; });
  return {high, a * b};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
