// The distance biases of paged decoding, from a table of f32, for the rows of one warp. They come with their
// keys, since any load of that warp's own would queue behind those.
#pragma once

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/hopper/narrow/tiles.cuh"
#include "cuda/attention/mma/rows.cuh"

namespace seqkern::cuda::hopper::narrow {

class BiasTile {
 public:
  // Whether all of a tile's biases are the table's first column. `distance` is its first key less the
  // position of query 0.
  __device__ __forceinline__ static bool is_far(const DistanceBias& bias, int distance) {
    return distance + kTileRows - 1 <= -bias.reach;
  }

  // The warp that gathers calls it.
  __device__ __forceinline__ void fetch(const DistanceBias& bias, const mma::GroupedQueries& rows,
                                        int distance) {
    const int lane = threadIdx.x % kWarpSize;
    for (int row = 0; row < rows.count; ++row) {
      const BiasLine line(bias, rows.head(row), distance + lane - rows.query(row));
#pragma unroll
      for (int key = 0; key < kTileRows; key += kWarpSize)
        ptx::copy_async<sizeof(float)>(&values_[row][lane + key], line.address(key), true);
    }
  }

  // The warp that has the rows calls it. hide(scores) sets those to -inf that the band hides. Where a bias is
  // -inf too, the values that no row sees are cleared, as they may be NaN.
  template <class Hide, class ValueTile>
  __device__ __forceinline__ void add_to(Values& scores, int rows, Hide hide, ValueTile& v) const {
    const auto bias_at = [&](int i) {
      return values_[min(tile_row(row_of(i)), rows - 1)][first_column() + column_of(i)];
    };
    float least[4] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      scores[i] += bias_at(i);
      least[i % 4] = fminf(least[i % 4], bias_at(i));
    }
    hide(scores);
    if (!__any_sync(kAllLanes, fminf(fminf(least[0], least[1]), fminf(least[2], least[3])) == -INFINITY))
      return;

    uint32_t seen[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (bias_at(i) == -INFINITY) scores[i] = -INFINITY;  // A hidden key's score may be NaN.
      if (scores[i] != -INFINITY && tile_row(row_of(i)) < rows)
        seen[column_of(i) / 32] |= 1U << column_of(i) % 32;
    }
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if ((__reduce_or_sync(kAllLanes, seen[half] << first_column()) >> lane & 1) == 0)
        v.clear_row(half * kWarpSize + lane);
    }
    ptx::fence_async_shared();
    __syncwarp();
  }

 private:
  alignas(8) float values_[kWarpRows][kTileRows + 8];  // The padding spreads four rows over all banks.
};

}  // namespace seqkern::cuda::hopper::narrow
