// The softmax of a thread's two rows, one tile of scores at a time.
//
// Weights are relative to a reference, which need not be the row's maximum if no weight overflows. It moves
// only when a score passes it by kHeadroom, so most steps neither find a maximum nor rescale.
#pragma once

#include <climits>
#include <cmath>

#include "cuda/attention/exact_out.cuh"
#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/score_rule.h"
#include "cuda/attention/scores.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::hopper::forward {

// The sums of a thread's weights as the product with the values takes them, which an exact out is divided by.
struct RoundedSums {
  float sums[4] = {};  // As an accumulator, whose second column does not count.

  template <class T, int kPairs>
  __device__ __forceinline__ void add(const uint32_t (&weights)[kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4)
      count_weights<T>(sums, reinterpret_cast<const uint32_t(&)[4]>(weights[i]));
  }

  // Weights that dropout zeroes are never rounded, and count as they were.
  template <int kCount>
  __device__ __forceinline__ void drop_all_but(const uint32_t* kept, float (&weights)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kept[i / 32] & 1U << i % 32) continue;
      sums[2 * row_of(i)] += weights[i];
      weights[i] = 0;
    }
  }

  __device__ __forceinline__ float total(int row) const { return sum_over_lanes(sums[2 * row], 4); }
};

// A thread's scores are yet to be tilted along their rows, multiplied by a positive factor, and given an
// offset. Unless a reference moves, the softmax does that for free.
struct Pending {
  float factor = 1;
  float offsets[2] = {};
  float slope = 0;

  template <int kCount>
  __device__ __forceinline__ void tilt(float (&scores)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = fmaf(slope, column_of(i), scores[i]);
  }

  template <bool kMayTilt = false, int kCount>
  __device__ __forceinline__ void settle(float (&scores)[kCount]) {
    if constexpr (kMayTilt) tilt(scores);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = fmaf(scores[i], factor, offsets[row_of(i)]);
    *this = {};
  }
};

class OnlineSoftmax {
 public:
  // The true scores are `unit`, which is positive, times those passed in. ScoreRule explains `damping`.
  __device__ __forceinline__ OnlineSoftmax(float unit, float damping)
      : unit_(unit), damping_(damping), to_log2_(unit * kLog2e), headroom_(kHeadroom / to_log2_) {}

  // Both turn scores into weights: the first for a row's first tile, the second for the others.
  template <int kCount>
  __device__ __forceinline__ void start(float (&scores)[kCount]) {
    reference_[0] = reference_[1] = -INFINITY;
    sum_[0] = sum_[1] = 0;
    move_references(scores, largest_bits(scores));
    exponentiate(scores, to_log2_, shift_);
  }

  template <int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount]) {
    const int2 top = largest_bits(scores);
    moved_ = __any_sync(kAllLanes, top.x >= limit_[0] || top.y >= limit_[1]);
    if (moved_) move_references(scores, top);
    exponentiate(scores, to_log2_, shift_);
  }

  template <bool kMayTilt, int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount], Pending pending) {
    const int2 top = largest_bits(scores);
    const float rise = kMayTilt ? fmaxf(pending.slope * column_of(kCount - 1), 0) : 0;
    const auto may_pass = [&](int bits, int row) {
      const float bound = fmaf(__int_as_float(max(bits, 0)) + rise, pending.factor, pending.offsets[row]);
      return __float_as_int(bound) >= limit_[row];
    };
    moved_ = __any_sync(kAllLanes, may_pass(top.x, 0) || may_pass(top.y, 1));
    if (moved_) {
      pending.settle<kMayTilt>(scores);
      move_references(scores, largest_bits(scores));
    }
    const auto shift = [&](int row) { return fmaf(-pending.offsets[row], to_log2_, shift_[row]); };
    if constexpr (kMayTilt) pending.tilt(scores);  // Here it hides among the exponentials.
    exponentiate(scores, pending.factor * to_log2_, {shift(0), shift(1)});
  }

  // Brings sums over the tiles before the last `update` to its references.
  template <int kSums>
  __device__ __forceinline__ void rescale(float (&sums)[kSums]) const {
    if (!moved_) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= correction_[row_of(i)];
  }

  __device__ __forceinline__ float reference(int row) const { return reference_[row]; }
  __device__ __forceinline__ float total(int row) const { return sum_over_lanes(sum_[row], 4); }

  __device__ __forceinline__ float log_sum_exp(int row, float total) const {
    return row_lse(reference_[row], total, unit_, damping_);
  }

 private:
  // In powers of two. Rounding may double it for huge scores, and a weight must fit f16.
  static constexpr float kHeadroom = kWeightSlack - 1;
  // Beyond this, a reference times log2(e) is too coarse to subtract after scaling, or overflows.
  static constexpr float kLargestShift = 256;

  // Unless both are negative, two floats compare as their bits do, and integers have a maximum of three.
  template <int kCount>
  __device__ __forceinline__ static int2 largest_bits(const float (&scores)[kCount]) {
    int top[2][2] = {{INT_MIN, INT_MIN}, {INT_MIN, INT_MIN}};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      int& chain = top[row_of(i)][i / 4 % 2];
      chain = __vimax3_s32(chain, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    return {max(top[0][0], top[0][1]), max(top[1][0], top[1][1])};
  }

  template <int kCount>
  __device__ __forceinline__ void move_references(float (&scores)[kCount], int2 top) {
    // A row's bits give its maximum as soon as one of its lanes has a score that is not negative.
    float maxima[2] = {maximum_over_lanes(__int_as_float(top.x), 4),
                       maximum_over_lanes(__int_as_float(top.y), 4)};
    if (__any_sync(kAllLanes, !(maxima[0] >= 0 && maxima[1] >= 0))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) maxima[row_of(i)] = fmaxf(maxima[row_of(i)], scores[i]);
      for (float& maximum : maxima) maximum = maximum_over_lanes(maximum, 4);
    }

    float early_shift[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float maximum = maxima[row];
      const bool moves = maximum > reference_[row] + headroom_;
      correction_[row] = moves ? fast_exp2((reference_[row] - maximum) * to_log2_) : 1;
      sum_[row] *= correction_[row];
      if (moves) reference_[row] = maximum;

      const float shift = row_shift(reference_[row]);
      const float limit = reference_[row] + headroom_;
      const bool extreme = fabsf(shift * to_log2_) > kLargestShift;
      early_shift[row] = extreme ? shift : 0;
      shift_[row] = extreme ? damping_ : fmaf(shift, to_log2_, damping_);
      limit_[row] = extreme || limit < 0 ? INT_MIN : __float_as_int(limit);
    }
    if (__any_sync(kAllLanes, early_shift[0] != 0 || early_shift[1] != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= early_shift[row_of(i)];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void exponentiate(float (&scores)[kCount], float factor,
                                               const float (&shifts)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, -shifts[row_of(i)]));
      sum_[row_of(i)] += scores[i];
    }
  }

  float unit_;
  float damping_;
  float to_log2_;
  float headroom_;
  float reference_[2] = {};
  float shift_[2];     // The reference in powers of two.
  int limit_[2];       // The bits of the least score that needs a closer look.
  float sum_[2] = {};  // Over this thread's columns.
  float correction_[2];
  bool moved_;
};

}  // namespace seqkern::cuda::hopper::forward
