#pragma once

#include "cuda/attention/hopper/bias_table.h"
#include "cuda/launch.cuh"

namespace seqkern::cuda::hopper {

// Where a tile's biases are. A step is one key onwards from its first score, or one query back.
struct TileBias {
  int corner = 0;
  BiasTable::Line line = {};

  // A whole warp calls it, ahead of those that will add them. `distance` is that of the first score.
  template <int kQueries, int kKeys>
  __device__ __forceinline__ static TileBias find(const BiasTable& table, int head, int distance) {
    static_assert(kQueries <= BiasTable::kMostQueries && kKeys <= BiasTable::kMostKeys);
    if (!table) return {};
    const int farthest = table.reach + BiasTable::kMostQueries;
    const uint32_t corner =
        head * table.head_stride + table.reach + BiasTable::kMargin + min(max(distance, -farthest), farthest);
    const BiasTable::Line line = table.lines[corner / BiasTable::kStretch];
    const TileBias bias{static_cast<int>(corner),
                        {fmaf(line.slope, corner % BiasTable::kStretch, line.start), line.slope}};
    if (!bias.is_straight()) {
      constexpr int kSectorPairs = 4;
#pragma unroll 1
      for (int step = threadIdx.x % kWarpSize * kSectorPairs - kQueries; step <= kKeys;
           step += kWarpSize * kSectorPairs)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(table.pairs + bias.corner + step));
    }
    return bias;
  }

  __device__ __forceinline__ bool is_straight() const { return line.slope == line.slope; }

  __device__ __forceinline__ const float2* pairs_from(const BiasTable& table, int step) const {
    return reinterpret_cast<const float2*>(table.pairs) + (corner + step);
  }
};

}  // namespace seqkern::cuda::hopper
