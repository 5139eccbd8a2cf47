// Between the products of both narrow backward kernels. Rows are streamed tokens, and columns global ones.
#pragma once

#include "cuda/attention/hopper/narrow/tiles.cuh"
#include "cuda/attention/kept_weights.cuh"
#include "cuda/attention/query_terms.cuh"
#include "cuda/attention/score_rule.h"

namespace seqkern::cuda::hopper::narrow {

// A bit for each of a thread's values that dropout keeps, which draw(rule) gives if there is any.
template <class Draw>
__device__ __forceinline__ uint32_t kept_values(const AttentionInputs& inputs, Draw draw) {
  if (!inputs.has_dropout) return ~0U;
  const WeightDropout rule(inputs.dropout);
  return rule.active() ? draw(rule) : ~0U;
}

template <class T>
class ScoreGradients {
 public:
  Pairs weights;  // After dropout, but for the factor of the kept ones.
  Pairs dscores;

  __device__ __forceinline__ ScoreGradients(const AttentionInputs& inputs, const ScoreRule& score_rule,
                                            int globals)
      : score_rule_(score_rule), kept_scale_(kept_scale(inputs)), globals_(globals) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) present_ |= uint32_t{first_column() + column_of(i) < globals} << i;
  }

  // `hidden_rows` has a bit for each row of the tile, and `kept` for each of the thread's values. terms_of(i)
  // gives the Terms of value i.
  template <class TermsOf>
  __device__ __forceinline__ void compute(const Values& products, const Values& dweights,
                                          uint64_t hidden_rows, uint32_t kept, TermsOf terms_of) {
    constexpr uint32_t kFirstRow = 0x33333333;
    const uint64_t hidden = hidden_rows >> tile_row(0);
    const uint32_t visible = present_ & ((hidden & 1 ? 0 : kFirstRow) | (hidden >> 8 & 1 ? 0 : ~kFirstRow));
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      float weight[8] = {};
      float dscore[8] = {};
      if (column_of(first) < globals_) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const int i = first + j;
          const Terms terms = terms_of(i);
          const float whole = recomputed_weight(__fmul_rn(products[i], score_rule_.early) - terms.shift,
                                                terms.log_sum, score_rule_.late * kLog2e);
          const float dweight = kept >> i & 1 ? dweights[i] * kept_scale_ : 0;
          weight[j] = (visible & kept) >> i & 1 ? whole : 0;
          dscore[j] = visible >> i & 1 ? whole * (dweight - terms.delta) : 0;
        }
      }
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        weights[(first + j) / 2] = pack<T>(weight[j], weight[j + 1]);
        dscores[(first + j) / 2] = pack<T>(dscore[j], dscore[j + 1]);
      }
    }
  }

 private:
  const ScoreRule& score_rule_;
  float kept_scale_;
  int globals_;
  uint32_t present_ = 0;  // A bit for each value whose column holds a global token.
};

}  // namespace seqkern::cuda::hopper::narrow
