#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// What both kernels need: aligned f16 or bf16 keys, and no mask, dropout or scale per channel.
bool has_decodable_options(const AttentionProblem& problem);

// Up to head size 128, with at most one tile of queries for each key head. It takes a distance bias of
// f32 with pages, for a quarter of that tile.
Candidate<AttentionProblem> hopper_decoding(const AttentionProblem& problem, const DeviceInfo& device);

// For keys of 257 to 576 channels, of which up to 512 are their values, without a distance bias.
Candidate<AttentionProblem> latent_decoding(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
