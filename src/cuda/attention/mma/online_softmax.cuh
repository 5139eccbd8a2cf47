#pragma once

#include "cuda/attention/exact_out.cuh"
#include "cuda/attention/score_rule.h"
#include "cuda/attention/scores.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::mma {

// The running state of a lane's rows. A weight is exp(late * (score - reference)), and the reference is the
// row's maximum as of when a score last passed it by a wide margin. So most tiles rescale nothing.
template <class T, class Scores>
class OnlineSoftmax {
  static constexpr int kRows = Scores::kLaneRows;

  // An exponent takes one fused operation if the reference is multiplied beforehand, which rounds it. Up to
  // this size that is lost in a 16-bit type. Beyond it, and for f32, the reference is subtracted first.
  static constexpr bool kFuses = sizeof(T) == 2;
  static constexpr float kLargestOffset = 1024;

 public:
  __device__ __forceinline__ explicit OnlineSoftmax(const ScoreRule& score_rule)
      : factor_(score_rule.late * kLog2e), damping_(score_rule.damping) {
#pragma unroll
    for (float& reference : reference_) reference = -INFINITY;
  }

  // Raises the references if these scores need it, and rescales the weighted values so far.
  template <class Result>
  __device__ __forceinline__ void admit(Scores& scores, Result& result) {
    float highest[kRows] = {};
    scores.for_each([&](float& score, int row, int column) {
      highest[row] = column == 0 ? score : fmaxf(highest[row], score);
    });
    bool passed = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) passed |= (highest[row] - reference_[row]) * factor_ > kWeightSlack;

    if (__any_sync(kAllLanes, passed)) {
      float decay[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float maximum = fmaxf(reference_[row], maximum_over_lanes(highest[row], Scores::kLanesPerRow));
        decay[row] = fast_exp2((reference_[row] - row_shift(maximum)) * factor_);
        reference_[row] = maximum;
        sum_[row] *= decay[row];
        rounded_sum_[row] *= decay[row];
      }
      result.for_each([&](float& value, int row, int) { value *= decay[row]; });
    }

    bool is_coarse = !kFuses;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      offset_[row] = fmaf(row_shift(reference_[row]), factor_, damping_);
      is_coarse |= fabsf(offset_[row]) > kLargestOffset;
    }
    if (!kFuses || __any_sync(kAllLanes, is_coarse)) {
      scores.for_each([&](float& score, int row, int) { score -= row_shift(reference_[row]); });
#pragma unroll
      for (float& offset : offset_) offset = damping_;
    }
  }

  // Counts the weights that dropout drops, and then hides their scores. Done after `weigh`, the branch around
  // it would keep the exponentials from overlapping with the next product.
  template <class Kept>
  __device__ __forceinline__ void drop(Scores& scores, const Kept& kept) {
    accumulate(scores, [&](float& score, int row, int column) {
      const float dropped = kept(row, column) ? 0.F : weight(score, row);
      score = kept(row, column) ? score : -INFINITY;
      rounded_sum_[row] += dropped;
      return dropped;
    });
  }

  // Turns scores into weights.
  __device__ __forceinline__ void weigh(Scores& scores) {
    accumulate(scores, [&](float& score, int row, int) { return score = weight(score, row); });
  }

  // Counts the kept weights again, as the product with the values takes them.
  template <class Weights>
  __device__ __forceinline__ void count_rounded(const Weights& weights) {
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      float sums[4] = {rounded_sum_[row], 0, rounded_sum_[row + 1], 0};
#pragma unroll
      for (int k = 0; k < weights.kSteps; ++k) count_weights<T>(sums, weights.step[k][row / 2]);
      rounded_sum_[row] = sums[0];
      rounded_sum_[row + 1] = sums[2];
    }
  }

  __device__ __forceinline__ float reference(int row) const { return reference_[row]; }

  // The whole warp calls these two.
  __device__ __forceinline__ float sum(int row) const {
    return sum_over_lanes(sum_[row], Scores::kLanesPerRow);
  }

  __device__ __forceinline__ float rounded_sum(int row) const {
    return sizeof(T) == 2 ? sum_over_lanes(rounded_sum_[row], Scores::kLanesPerRow) : sum(row);
  }

 private:
  __device__ __forceinline__ float weight(float score, int row) const {
    return fast_exp2(score * factor_ - offset_[row]);
  }

  // Sums a tile by itself first, which rounds less than one long chain.
  template <class Term>
  __device__ __forceinline__ void accumulate(Scores& scores, Term term) {
    float tile_sum[kRows] = {};
    scores.for_each([&](float& score, int row, int column) {
      const float value = term(score, row, column);
      tile_sum[row] = column == 0 ? value : tile_sum[row] + value;
    });
#pragma unroll
    for (int row = 0; row < kRows; ++row) sum_[row] += tile_sum[row];
  }

  float factor_;
  float damping_;
  float reference_[kRows];
  float offset_[kRows];
  float sum_[kRows] = {};
  float rounded_sum_[kRows] = {};
};

}  // namespace seqkern::cuda::mma
