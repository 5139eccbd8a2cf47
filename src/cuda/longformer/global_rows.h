// Longformer's global rows. They take the best path up to `path` that their tensors allow, and the workspace
// is enough for any.
#pragma once

#include <cstddef>

#include "cuda/longformer/companion.h"

namespace seqkern::cuda {

size_t global_rows_workspace_size(const LongformerProblem& problem, const DeviceInfo& device);
size_t global_rows_workspace_size(const LongformerBackwardProblem& problem, const DeviceInfo& device);

// The part that runs beside the ordinary rows, if any.
template <class Problem>
Companion companion_for(const Queue& queue, CudaPath path, const Problem& problem, const TokenIndex& index,
                        std::byte* workspace);

// The rest, after the ordinary rows.
void launch_global_rows(const Queue& queue, CudaPath path, const LongformerProblem& problem,
                        const TokenIndex& index, std::byte* workspace);
void launch_global_rows(const Queue& queue, CudaPath path, const LongformerBackwardProblem& problem,
                        const TokenIndex& index, std::byte* workspace);

}  // namespace seqkern::cuda
