// The forward on Hopper, for f16 and bf16, head sizes up to 256 that are multiples of 8, and layouts that TMA
// can address.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

Candidate<AttentionProblem> hopper_attention(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
