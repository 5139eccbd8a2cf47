// The forward of one tile of queries. Warps that hold none of them skip the softmax.
#pragma once

#include "cuda/attention/hopper/forward/softmax.cuh"
#include "cuda/attention/hopper/narrow/products.cuh"
#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::hopper::narrow {

template <class T, int kColumns>
class Attender {
 public:
  float sums[kColumns / 2] = {};  // Of weights times values.

  __device__ __forceinline__ Attender(const Tile<T, kColumns>& q, int rows, const ScoreRule& score_rule,
                                      bool counts_rounded)
      : q_(q),
        has_rows_(warp_row() < rows),
        counts_rounded_(counts_rounded),
        factor_(score_rule.factor()),
        softmax_(score_rule.late, score_rule.damping) {}

  // bound(products) and hide(scores) come before the softmax, and drop(weights, rounded sums) after it.
  template <class Bound, class Hide, class Drop>
  __device__ __forceinline__ void add(const Tile<T, kColumns>& k, const Tile<T, kColumns>& v, Bound bound,
                                      Hide hide, Drop drop) {
    Values scores;
    start_dot_products(scores, q_, k);
    finish_products(scores);
    if (has_rows_) {
      bound(scores);
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, factor_);
      hide(scores);
      if (has_started_) {
        softmax_.update(scores);
        softmax_.rescale(sums);
        softmax_.rescale(rounded_.sums);
      } else {
        softmax_.start(scores);
      }
      has_started_ = true;
      drop(scores, rounded_);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) weights_[i / 2] = pack<T>(scores[i], scores[i + 1]);
      if (counts_rounded_) rounded_.add<T>(weights_);
    }
    ptx::pin(sums);
    start_weighted_sum(sums, weights_, v, 0, true);
    finish_products(sums, weights_);
  }

  // What the sums of the thread's first or second row are relative to. The whole warp calls it.
  __device__ __forceinline__ mma::SplitResults::Row totals(int row, float validity) const {
    return {has_started_ ? softmax_.reference(row) : -INFINITY, softmax_.total(row) * validity,
            rounded_.total(row) * validity};
  }

 private:
  const Tile<T, kColumns>& q_;
  bool has_rows_;
  bool has_started_ = false;
  bool counts_rounded_;
  float factor_;
  forward::OnlineSoftmax softmax_;
  forward::RoundedSums rounded_;
  Pairs weights_ = {};
};

}  // namespace seqkern::cuda::hopper::narrow
