#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// For f16 and bf16 up to head size 128, with at most one tile of queries for each key head, and no mask,
// dropout or scale per channel.
Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
