// What the loader knows of a step, and the warps that compute cannot work out.
#pragma once

#include "cuda/attention/hopper/tile_bias.cuh"
#include "cuda/attention/mask_tiles.h"

namespace seqkern::cuda::hopper::forward {

// A TileKind for each warpgroup's first and second half of the keys.
struct StepKinds {
  static constexpr uint32_t kAllWhole = 0x555;

  uint32_t bits;

  __device__ __forceinline__ StepKinds of_group(int group) const { return {bits >> 4 * group & 15}; }
  __device__ __forceinline__ bool shows_any() const { return (bits & kAllWhole) != 0; }
  __device__ __forceinline__ bool has_mixed() const { return (bits & bits >> 1 & kAllWhole) != 0; }
  __device__ __forceinline__ bool hides(int half) const { return (bits >> 2 * half & kWholeTile) == 0; }
};

struct StepNote {
  int place;  // Among the tiles of the work's band. Negative after the last.
  StepKinds kinds = {};
  TileBias bias = {};
};

}  // namespace seqkern::cuda::hopper::forward
