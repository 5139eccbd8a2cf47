// Writing and joining the results of blocks that share the columns of the same rows.
#pragma once

#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/scores.cuh"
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
  static_assert(SplitResults::kMaxCount <= kSplitsPerLane * kWarpSize);

  static int lanes_for(int count) {
    int lanes = 1;
    while (lanes * kSplitsPerLane < count) lanes *= 2;
    return lanes;
  }

  // The row has `count` slots from `first_slot` on. Without splits.rows, their values are just added.
  __device__ __forceinline__ MergedRow(const SplitResults& splits, unsigned first_slot, int count,
                                       int channel, int lanes, float late)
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
#pragma unroll
    for (int index = 0; index < kSplitsPerLane; ++index) {
      const float weight = fast_exp2((totals[index].maximum - row_shift(maximum)) * (late * kLog2e));
      sum += weight * totals[index].sum;
      merged_[0] += weight * values[index].x;
      merged_[1] += weight * values[index].y;
      merged_[2] += weight * values[index].z;
      merged_[3] += weight * values[index].w;
    }
    sum = sum_over_lanes(sum, lanes);
    const float factor = splits.rows ? row_normaliser(sum) : 1;
#pragma unroll
    for (float& value : merged_) value = sum_over_lanes(value, lanes) * factor;
    lse_ = maximum * late + __logf(sum);
  }

  // `lse` may be absent.
  __device__ __forceinline__ void write(const HeadsView& out, const HeadsView& lse, int item, int head,
                                        int token, int64_t channels) const {
    if (!is_leader_) return;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      if (channel_ + index < channels)
        store(out, out.offset(item, head, token, channel_ + index), merged_[index]);
    }
    if (lse && channel_ == 0) *static_cast<float*>(lse.at(item, head, token)) = lse_;
  }

 private:
  int channel_;
  bool is_leader_;
  float merged_[kChannels] = {};
  float lse_;
};

}  // namespace seqkern::cuda::mma
