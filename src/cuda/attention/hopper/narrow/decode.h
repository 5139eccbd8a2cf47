#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// What both kernels need: aligned f16 or bf16 keys, and no dropout or scale per channel.
bool has_decodable_options(const AttentionProblem& problem);

// Up to head size 128, with at most one tile of queries for each key head. Of masks it takes a SharedMask,
// without pages or a distance bias.
Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device);

// For keys of 257 to 576 channels, of which up to 512 are their values, without a mask or a distance bias.
Candidate<AttentionProblem> latent_decoding(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
