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
  const auto rounded = [](F32 floats) {
    const auto words = bits_as<U32>(floats);
    return words + 0x7fff + (words >> 16 & 1);
  };
  return bits_as<F32>(rounded(first) >> 16 | (rounded(second) & 0xffff0000));
}

}  // namespace seqkern::cpu::SEQKERN_ISA
