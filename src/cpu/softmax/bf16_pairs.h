// Neighbouring bf16 numbers as the halves of 32-bit words. Where their order does not matter, this converts
// two vectors at a time and moves nothing between lanes.
#pragma once

#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct PairHalves {
  F32 first;
  F32 second;
};

SEQKERN_HOST_INLINE PairHalves split_pairs(F32 pairs) {
  const auto words = bits_as<U32>(pairs);
  return {bits_as<F32>(words << 16), bits_as<F32>(words & 0xffff0000)};
}

// Rounds to nearest, ties to even. A NaN must stem from bf16 numbers or from arithmetic: its low half is then
// zero, and cannot carry.
SEQKERN_HOST_INLINE F32 join_pairs(F32 first, F32 second) {
  using Halves = Vec<uint16_t>;
  const auto a = bits_as<U32>(first);
  const auto b = bits_as<U32>(second);
  const auto high = bits_as<Halves>(a >> 16 | (b & 0xffff0000));
  const auto low = bits_as<Halves>((a & 0xffff) | b << 16);
  return bits_as<F32>((low | (high & 1)) > 0x8000 ? high + 1 : high);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
