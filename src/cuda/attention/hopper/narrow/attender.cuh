// The forward of one tile of queries. Warps that hold none of them skip the softmax.
#pragma once

#include "cuda/attention/hopper/forward/softmax.cuh"
#include "cuda/attention/hopper/narrow/products.cuh"
#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::hopper::narrow {

// The step between the two products.
template <class T>
class Weigher {
 public:
  Pairs weights = {};

  __device__ __forceinline__ Weigher(int rows, const ScoreRule& score_rule, bool counts_rounded)
      : has_rows_(warp_row() < rows),
        counts_rounded_(counts_rounded),
        factor_(score_rule.factor()),
        softmax_(score_rule.late, score_rule.damping) {}

  // bound(products) and hide(scores) come before the softmax, and drop(weights, rounded sums) after it. It
  // rescales `sums`, which are laid out as accumulators.
  template <class Bound, class Hide, class Drop, class... Sums>
  __device__ __forceinline__ void weigh(Values& scores, Bound bound, Hide hide, Drop drop, Sums&... sums) {
    if (!has_rows_) return;
    bound(scores);
    if (factor_ != 1) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, factor_);
    }
    hide(scores);
    if (has_started_) {
      softmax_.update(scores);
      (softmax_.rescale(sums), ...);
      softmax_.rescale(rounded_.sums);
    } else {
      softmax_.start(scores);
    }
    has_started_ = true;
    drop(scores, rounded_);
#pragma unroll
    for (int i = 0; i < kValues; i += 2) weights[i / 2] = pack<T>(scores[i], scores[i + 1]);
    if (counts_rounded_) rounded_.add<T>(weights);
  }

  // What the sums of the thread's first or second row are relative to. The whole warp calls it.
  __device__ __forceinline__ mma::SplitResults::Row totals(int row, float validity) const {
    return {has_started_ ? softmax_.reference(row) : -INFINITY, softmax_.total(row) * validity,
            rounded_.total(row) * validity};
  }

 private:
  bool has_rows_;
  bool has_started_ = false;
  bool counts_rounded_;
  float factor_;
  forward::OnlineSoftmax softmax_;
  forward::RoundedSums rounded_;
};

template <class T, int kColumns>
class Attender : public Weigher<T> {
 public:
  float sums[kColumns / 2] = {};  // Of weights times values.

  __device__ __forceinline__ Attender(const Tile<T, kColumns>& q, int rows, const ScoreRule& score_rule,
                                      bool counts_rounded)
      : Weigher<T>(rows, score_rule, counts_rounded), q_(q) {}

  template <class Bound, class Hide, class Drop>
  __device__ __forceinline__ void add(const Tile<T, kColumns>& k, const Tile<T, kColumns>& v, Bound bound,
                                      Hide hide, Drop drop) {
    Values scores;
    start_dot_products(scores, q_, k);
    finish_products(scores);
    this->weigh(scores, bound, hide, drop, sums);
    ptx::pin(sums);
    start_weighted_sum(sums, this->weights, v, 0, true);
    finish_products(sums, this->weights);
  }

 private:
  const Tile<T, kColumns>& q_;
};

}  // namespace seqkern::cuda::hopper::narrow
