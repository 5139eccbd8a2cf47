// The forward on Hopper, for f16 and bf16, head sizes that are multiples of 8, and layouts that TMA can
// address. Heads of over 256, up to 576 with values up to 512, take no options but the band.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

Candidate<AttentionProblem> hopper_attention(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
