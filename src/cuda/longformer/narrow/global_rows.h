// The global rows of the items that have few, or in the forward a tile for each block of a head. Both kernels
// leave a row's result, or its dq, in one slot for each of its tile's blocks.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/attention/hopper/narrow/tiling.h"
#include "cuda/attention/mma/parameters.h"
#include "cuda/longformer/token_index.h"

namespace seqkern::cuda::hopper::narrow {

struct GlobalRows {
  TokenIndex tokens;
  mma::SplitResults slots;  // kTileRows for each block. Their count is that of a head's blocks.
  bool compact_q;
  bool is_early;         // It runs beside the kernel before it, and does not wait for it.
  bool adds_dk = false;  // To what the gradient holds.
  bool adds_dv = false;
};

// For f16 and bf16 with up to kMostChannels, whose tensors TMA can address.
void launch_global_rows(const Queue& queue, const AttentionProblem& global, const GlobalRows& rows);

// Also writes dk and dv, of the items without global tokens too.
void launch_global_rows(const Queue& queue, const AttentionBackwardProblem& global, const GlobalRows& rows);

}  // namespace seqkern::cuda::hopper::narrow
