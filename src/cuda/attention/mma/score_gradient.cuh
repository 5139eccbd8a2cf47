// The step between the products of every backward pass.
#pragma once

#include "cuda/attention/mma/modifiers.cuh"
#include "cuda/attention/query_terms.cuh"

namespace seqkern::cuda::mma {

// Turns the products dout.v into the gradients of the weights before dropout.
template <class Scores, class Walk>
__device__ __forceinline__ KeptWeights<Scores> undo_dropout(Scores& gradients, const Walk& walk,
                                                            int first_column) {
  KeptWeights<Scores> kept;
  if (walk.inputs.has_dropout) {
    kept.draw(walk, first_column);
    const float scale = kept_scale(walk.inputs);
    gradients.for_each(
        [&](float& gradient, int row, int column) { gradient = kept(row, column) ? gradient * scale : 0.F; });
  }
  return kept;
}

// Takes the products q.k and dout.v of a tile. Leaves the weights before dropout, and the gradient of the
// scores: of those before the cap, or for the passes of the mask and the bias after it. terms(row, column)
// gives the Terms of a lane's element. Unless `has_shifts`, none of the warp's has a shift.
template <class Shape, class Scores, class Walk, class TermsOf>
__device__ __forceinline__ KeptWeights<Scores> differentiate(Scores& scores, Scores& gradients,
                                                             const ScoreRule& score_rule, const Walk& walk,
                                                             int first_column, const TermsOf& terms,
                                                             bool has_shifts = true) {
  const KeptWeights<Scores> kept =
      Shape::kMayDrop ? undo_dropout(gradients, walk, first_column) : KeptWeights<Scores>{};
  modify<Shape>(scores, score_rule, walk, first_column, [&](float ratio, int row, int column) {
    if constexpr (Shape::kPass != Pass::kMaskGradient && Shape::kPass != Pass::kBiasGradient) {
      // Scales the distance from delta by the cap's slope, so that the loop below serves both cases.
      const float delta = terms(row, column).delta;
      float& gradient = gradients.at(row, column);
      gradient = (gradient - delta) * (1 - ratio * ratio) + delta;
    }
  });
  const float to_log2 = score_rule.late * kLog2e;
  if (has_shifts) {
    // No weight passes 1, also where large scores were rounded otherwise by the kernel that gave the terms.
    scores.for_each([&](float& score, int row, int column) {
      const Terms& query = terms(row, column);
      asm("min.NaN.f32 %0, %1, %2;"
          : "=f"(score)
          : "f"(score - query.shift), "f"(query.log_sum * __frcp_rn(to_log2)));
    });
  }
  scores.for_each([&](float& score, int row, int column) {
    const Terms& query = terms(row, column);
    score = fast_exp2(fmaf(score, to_log2, -query.log_sum));
    gradients.at(row, column) = score * (gradients.at(row, column) - query.delta);
  });
  return kept;
}

// The terms of a lane's rows, where rows are queries.
template <class Scores>
struct RowTerms {
  Terms of_row[Scores::kLaneRows];

  template <class Walk>
  __device__ __forceinline__ RowTerms(const Terms* terms, const Walk& walk) {
#pragma unroll
    for (int row = 0; row < Scores::kLaneRows; ++row) {
      const int block_row = Scores::block_row(row);
      of_row[row] = block_row < walk.row_count ? terms[walk.terms_index(block_row)] : Terms::of_empty_row();
    }
  }

  __device__ __forceinline__ const Terms& operator()(int row, int /*column*/) const { return of_row[row]; }
};

// Where columns are queries, their terms lie in the margin of a tile.
template <class Shape, class Tile>
struct ColumnTerms {
  const Tile& tile;

  __device__ __forceinline__ const Terms& of_query(int query) const {
    return *reinterpret_cast<const Terms*>(tile.margin(query));
  }
  __device__ __forceinline__ const Terms& operator()(int /*row*/, int column) const {
    return of_query(Shape::Scores::block_column(column));
  }

  __device__ __forceinline__ bool have_shifts() const {
    if (sizeof(typename Shape::T) == 4) return true;
    bool found = false;
#pragma unroll
    for (int first = 0; first < Shape::kColumns; first += kWarpSize)
      found |= of_query((first + threadIdx.x % kWarpSize) % Shape::kColumns).shift != 0;
    return __any_sync(kAllLanes, found);
  }
};

}  // namespace seqkern::cuda::mma
