#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"
#include "cuda/longformer/family.h"

namespace seqkern::cuda {

// Serves f16 and bf16 with head sizes that are multiples of 8, up to 256, in layouts that TMA can address.
Candidate<AttentionBackwardProblem> hopper_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device);

// The same up to a head size of 128, unless the result must be deterministic.
RowsCandidate<AttentionBackwardProblem> hopper_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device);

}  // namespace seqkern::cuda
