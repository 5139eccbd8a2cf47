// Whether one thread's row holds numbers that a weight of zero would not remove.
#pragma once

#include "backend/attention/unseen_keys.h"

namespace seqkern::cuda {

__device__ __forceinline__ uint32_t bits_of_piece(const WildBits& wild_bits, uint4 words) {
  return wild_bits(words.x) | wild_bits(words.y) | wild_bits(words.z) | wild_bits(words.w);
}

__device__ __forceinline__ bool is_wild(const ConstHeadsView& view, const void* row, int channels,
                                        bool in_pieces) {
  if (view.dtype == DType::kI8) return false;
  WildBits wild_bits(view.dtype);
  if (view.dtype == DType::kF8E4M3) {
    wild_bits.signs = 0x80808080;
    wild_bits.margins = 0x01010101;
  }
  uint32_t wild = 0;
  if (in_pieces) {
#pragma unroll 2
    for (int piece = 0; piece < channels * view.element_size / 16; ++piece)
      wild |= bits_of_piece(wild_bits, static_cast<const uint4*>(row)[piece]);
  } else {
    for (int channel = 0; channel < channels; ++channel) {
      const int64_t at = channel * view.channel_stride;
      wild |= wild_bits(view.element_size == 4   ? static_cast<const uint32_t*>(row)[at]
                        : view.element_size == 2 ? static_cast<const uint16_t*>(row)[at]
                                                 : static_cast<const uint8_t*>(row)[at]);
    }
  }
  return wild != 0;
}

}  // namespace seqkern::cuda
