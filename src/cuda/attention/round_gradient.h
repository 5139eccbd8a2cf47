// From the sums of a gradient to its tensor.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/device.h"
#include "cuda/longformer/token_index.h"

namespace seqkern::cuda {

// All write f16 or bf16 rows that start on 16 bytes and have adjacent channels.
void round_gradient(const Queue& queue, const GradientSums& sums, const HeadsView& gradient);

// Also applies the scale, unless it is one per channel, and makes invalid items NaN.
void round_query_gradient(const Queue& queue, const GradientSums& sums,
                          const AttentionBackwardProblem& problem);

// For Longformer's global keys, whose sums lie in GatheredTile's order.
void round_gathered_gradient(const Queue& queue, const GradientSums& sums, const HeadsView& gradient,
                             const TokenIndex& tokens);

}  // namespace seqkern::cuda
