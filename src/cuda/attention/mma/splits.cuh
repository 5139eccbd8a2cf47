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

// Four channels of one row, joined by `lanes` neighbouring threads. With several, whole warps make them.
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
      : splits_(splits), first_slot_(first_slot), count_(count), lanes_(lanes) {
    SplitResults::Row totals[kSplitsPerLane];
    for_each_split([&](int index, int split) {
      totals[index] = split < count && splits.rows ? splits.rows[first_slot + split]
                                                   : SplitResults::Row{splits.rows ? -INFINITY : 0, 0};
    });
    load(channel);
    float maximum = -INFINITY;
    for_each_split([&](int index, int) { maximum = fmaxf(maximum, totals[index].maximum); });
    maximum = maximum_over_lanes(maximum, lanes);

    float sums[2] = {};
    for_each_split([&](int index, int) {
      weights_[index] = fast_exp2((totals[index].maximum - row_shift(maximum)) * (score_rule.late * kLog2e));
      sums[0] += weights_[index] * totals[index].sum;
      sums[1] += weights_[index] * totals[index].rounded_sum;
    });
    add_up(sums[0], sums[1]);
    totals_ = {maximum, sums[0], sums[1]};
    end_ = RowEnd::of(maximum, sums[0], sums[1], score_rule, sink);
    if (!splits.rows) end_.factor = 1;
  }

  // To other channels of the same row.
  __device__ __forceinline__ void move_to(int channel) {
    load(channel);
    add_up();
  }

  // These two are for a further merge.
  __device__ __forceinline__ SplitResults::Row totals() const { return totals_; }
  __device__ __forceinline__ float4 sums() const { return {sums_[0], sums_[1], sums_[2], sums_[3]}; }

  __device__ __forceinline__ void write(const MergedViews& to, int origin, int head, int token,
                                        int64_t channels) const {
    if (count_ == 0 || (threadIdx.x & (lanes_ - 1)) != 0) return;
    if (to.lse && channel_ == 0) *static_cast<float*>(to.lse.at(origin, head, token)) = end_.lse;
    const auto for_each_channel = [&](const HeadsView& view, auto visit) {
      if (!view) return;
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        if (channel_ + index < channels)
          visit(view.offset(origin, head, token, channel_ + index), sums_[index]);
      }
    };
    auto* const halves =
        static_cast<uint16_t*>(to.plain.data) + to.plain.offset(origin, head, token) + channel_;
    if (to.plain.element_size == 2 & to.plain.channel_stride == 1 & channel_ + kChannels <= channels &
        reinterpret_cast<uintptr_t>(halves) % sizeof(uint2) == 0) {
      const auto pair_at = [&](int index) {
        const float2 pair = float2{sums_[index], sums_[index + 1]} * end_.factor;
        return to.plain.dtype == DType::kF16 ? pack<Float16>(pair.x, pair.y) : pack<BFloat16>(pair.x, pair.y);
      };
      *reinterpret_cast<uint2*>(halves) = {pair_at(0), pair_at(2)};
    } else {
      for_each_channel(to.plain,
                       [&](int64_t offset, float value) { store(to.plain, offset, value * end_.factor); });
    }
    for_each_channel(to.exact, [&](int64_t offset, float value) {
      store_exact(to.exact, offset, to.plain.dtype, value * end_.exact_factor, value * end_.factor);
    });
  }

 private:
  // Calls visit(index, split) for the lane's own, and perhaps for a few past the last.
  template <class Visit>
  __device__ __forceinline__ void for_each_split(Visit visit) const {
#pragma unroll
    for (int index = 0; index < kSplitsPerLane; ++index) {
      if (index == kSplitsPerLane / 2 && index * lanes_ >= count_) break;
      visit(index, static_cast<int>(threadIdx.x & (lanes_ - 1)) + index * lanes_);
    }
  }

  __device__ __forceinline__ void load(int channel) {
    channel_ = channel;
    for_each_split([&](int index, int split) {
      const float* from = splits_.values + (first_slot_ + split) * splits_.width + channel;
      values_[index] =
          split < count_ && channel < splits_.width ? *reinterpret_cast<const float4*>(from) : float4{};
    });
  }

  // The lanes add up `more` too, in the same loop so that the shuffles overlap.
  template <class... More>
  __device__ __forceinline__ void add_up(More&... more) {
    sums_[0] = sums_[1] = sums_[2] = sums_[3] = 0;
    for_each_split([&](int index, int) {
      sums_[0] += weights_[index] * values_[index].x;
      sums_[1] += weights_[index] * values_[index].y;
      sums_[2] += weights_[index] * values_[index].z;
      sums_[3] += weights_[index] * values_[index].w;
    });
    for (int distance = 1; distance < lanes_; distance *= 2) {
      const auto add = [&](float& value) { value += __shfl_xor_sync(kAllLanes, value, distance); };
      (add(more), ...);
#pragma unroll
      for (float& sum : sums_) add(sum);
    }
  }

  SplitResults splits_;
  unsigned first_slot_;
  int count_;
  int lanes_;
  int channel_;
  float weights_[kSplitsPerLane];
  float4 values_[kSplitsPerLane];
  float sums_[kChannels];
  SplitResults::Row totals_;
  RowEnd end_;
};

}  // namespace seqkern::cuda::mma
