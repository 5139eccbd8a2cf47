// A boolean mask that is the same for all rows of a tile, as a cache's padding is. The gaps of key_gaps.h are
// then all that there is to know of it.
#pragma once

#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/attention/key_gaps.h"
#include "cuda/attention/tile_scan.cuh"

namespace seqkern::cuda::hopper::narrow {

class SharedMask {
 public:
  static bool suits(const AttentionInputs& inputs) {
    const ConstHeadsView& mask = inputs.mask;
    return mask.dtype == DType::kBool && mask.token_stride == 0 &&
           (mask.head_stride == 0 || inputs.group_size() == 1) && has_exact_gaps(inputs);
  }

  // Without bits it hides nothing.
  __device__ __forceinline__ SharedMask(const Gaps& gaps, const Share& share)
      : words_(gaps.bits ? gaps.bits + gaps.first_word : nullptr), end_(share.end), step_(share.step) {}

  // As a Stream's Skip.
  __device__ __forceinline__ int operator()(int key) {
    if (!words_) return key;
    return scan_.next(key, step_, end_, [&](int own) {
      const uint64_t bits = bits_from(own);
      return (~bits != 0 ? kWholeTile : 0) | (bits != 0 ? kHiddenTile : 0);
    });
  }

  // A bit for each key of the tile that it found last.
  __device__ __forceinline__ uint64_t hidden_keys(int key) const {
    return !words_ || scan_.found_whole() ? 0 : bits_from(key);
  }

 private:
  __device__ __forceinline__ uint64_t bits_from(int key) const {
    const auto word = [&](int offset) {
      return (key & ~31) + offset < end_ ? words_[(key + offset) / 32] : ~0U;
    };
    return __funnelshift_r(word(0), word(32), key) | uint64_t{__funnelshift_r(word(32), word(64), key)} << 32;
  }

  TileScan scan_;
  const uint32_t* words_;
  int end_;
  int step_;
};

}  // namespace seqkern::cuda::hopper::narrow
