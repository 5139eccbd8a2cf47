// Writing and joining the results of blocks that share the columns of the same rows.
#pragma once

#include "cuda/attention/exact_out.cuh"
#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/row_end.cuh"
#include "cuda/lanes.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

// Writes a block's result: to its slots in `values` if it is one of several, and else through `tile` to `to`.
template <class Result, class Walk, class Tile, class Rows>
__device__ __forceinline__ void store_result(Result& result, const Walk& walk, float* values, int width,
                                             Tile& tile, const Rows& to, int first_channel,
                                             bool adds = false) {
  if (walk.split_count == 1) return tile.store(result, to, first_channel, adds);
  ptx::wait_for_copies();
#pragma unroll
  for (int row = 0; row < Result::kLaneRows; ++row) {
    if (Result::block_row(row) >= walk.row_count) continue;
    float* slot = values + walk.split_slot(Result::block_row(row)) * width + first_channel;
#pragma unroll
    for (int column = 0; column < Result::kLaneColumns; column += 2) {
      if (first_channel + Result::block_column(column, 0) >= width) break;
      *reinterpret_cast<float2*>(slot + Result::block_column(column)) = {result.at(row, column),
                                                                         result.at(row, column + 1)};
    }
  }
}

// Four channels of one row, joined by `lanes` neighbouring threads. All of a warp's threads make one.
class MergedRow {
 public:
  // The time of a merge is that of its loads' latency, so a thread has few splits and loads them all at once.
  static constexpr int kSplitsPerLane = 8;
  static constexpr int kChannels = 4;
  static_assert(Cut::kMostSplits <= kSplitsPerLane * kWarpSize);

  SEQKERN_INLINE static int lanes_for(int count) {
    int lanes = 1;
    while (lanes * kSplitsPerLane < count) lanes *= 2;
    return lanes;
  }

  // The row has `count` slots from `first_slot` on. Without splits.rows, their values are just added.
  __device__ __forceinline__ MergedRow(const SplitResults& splits, unsigned first_slot, int count,
                                       int channel, int lanes, const ScoreRule& score_rule,
                                       float sink = -INFINITY)
      : channel_(channel), is_leader_(count > 0 && threadIdx.x % lanes == 0) {
    SplitResults::Row totals[kSplitsPerLane];
    float4 values[kSplitsPerLane];
    float maximum = -INFINITY;
#pragma unroll
    for (int index = 0; index < kSplitsPerLane; ++index) {
      const int split = threadIdx.x % lanes + index * lanes;
      const unsigned slot = first_slot + split;
      totals[index] = split < count && splits.rows ? splits.rows[slot]
                                                   : SplitResults::Row{splits.rows ? -INFINITY : 0, 0};
      values[index] = split < count
                          ? *reinterpret_cast<const float4*>(splits.values + slot * splits.width + channel)
                          : float4{};
      maximum = fmaxf(maximum, totals[index].maximum);
    }
    maximum = maximum_over_lanes(maximum, lanes);

    float sum = 0;
    float rounded_sum = 0;
#pragma unroll
    for (int index = 0; index < kSplitsPerLane; ++index) {
      const float weight =
          fast_exp2((totals[index].maximum - row_shift(maximum)) * (score_rule.late * kLog2e));
      sum += weight * totals[index].sum;
      rounded_sum += weight * totals[index].rounded_sum;
      merged_[0] += weight * values[index].x;
      merged_[1] += weight * values[index].y;
      merged_[2] += weight * values[index].z;
      merged_[3] += weight * values[index].w;
    }
    end_ =
        RowEnd::of(maximum, sum_over_lanes(sum, lanes), sum_over_lanes(rounded_sum, lanes), score_rule, sink);
    if (!splits.rows) end_.factor = 1;
#pragma unroll
    for (float& value : merged_) value = sum_over_lanes(value, lanes);
  }

  __device__ __forceinline__ void write(const MergedViews& to, int origin, int head, int token,
                                        int64_t channels) const {
    if (!is_leader_) return;
    if (to.lse && channel_ == 0) *static_cast<float*>(to.lse.at(origin, head, token)) = end_.lse;
    const auto for_each_channel = [&](const HeadsView& view, auto visit) {
      if (!view) return;
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        if (channel_ + index < channels)
          visit(view.offset(origin, head, token, channel_ + index), merged_[index]);
      }
    };
    for_each_channel(to.plain,
                     [&](int64_t offset, float value) { store(to.plain, offset, value * end_.factor); });
    for_each_channel(to.exact, [&](int64_t offset, float value) {
      store_exact(to.exact, offset, to.plain.dtype, value * end_.exact_factor, value * end_.factor);
    });
  }

 private:
  int channel_;
  bool is_leader_;
  float merged_[kChannels] = {};
  RowEnd end_;
};

}  // namespace seqkern::cuda::mma
