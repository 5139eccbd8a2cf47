#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// For few queries on aligned keys of 8 or 16 bits and up to 128 channels, without dropout or a scale per
// channel. Of masks it takes the booleans that all heads and queries share, as a cache's padding is.
template <CudaPath kPath>
Candidate<AttentionProblem> warp_decoding(const AttentionProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::cuda
