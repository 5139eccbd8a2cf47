#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

Kernel<MergeAttentionProblem> plain_merge_attention(const MergeAttentionProblem& problem);

}  // namespace seqkern::cuda
