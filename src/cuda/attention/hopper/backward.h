#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// Serves f16 and bf16 with head sizes that are multiples of 8, up to 256, in layouts that TMA can address.
Candidate<AttentionBackwardProblem> hopper_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device);

}  // namespace seqkern::cuda
