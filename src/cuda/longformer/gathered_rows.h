// The small kernels around the passes over gathered rows.
#pragma once

#include "cuda/longformer/passes.h"

namespace seqkern::cuda::longformer {

// Where the rows go that a pass over gathered rows left in its slots.
struct GatheredMerge {
  mma::SplitResults splits;  // Its count is the number of blocks per head.
  int tile_rows;
  mma::MergedViews to;
  bool is_compact = false;
  bool lone_blocks_write_rows = true;  // A block that shares its rows with no other uses no slots.
};

void merge_gathered_rows(const Queue& queue, const AttentionInputs& inputs, const TokenPass& pass,
                         const GatheredMerge& merge);

// Writes the terms of the global rows alone.
void launch_global_terms(const Queue& queue, const AttentionBackwardProblem& problem, const TokenIndex& index,
                         QueryTerms<float>* terms);

// From sums that lie in GatheredTile's order to the global keys' rows of dk and dv, where those are wanted.
void round_gathered_gradients(const Queue& queue, const AttentionBackwardProblem& problem,
                              const TokenIndex& index, const GradientSums& dk, const GradientSums& dv);

// Sets the first `rows` of dq to zero, or to NaN for an item that is not valid.
void clear_query_gradient(const Queue& queue, const AttentionBackwardProblem& problem,
                          const TokenIndex& index, int64_t rows);

}  // namespace seqkern::cuda::longformer
