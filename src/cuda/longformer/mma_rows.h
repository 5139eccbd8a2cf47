// Longformer's rows on the Ampere and plain paths. All of it is deterministic.
#pragma once

#include <cstddef>

#include "cuda/longformer/family.h"

namespace seqkern::cuda {

RowsCandidate<AttentionProblem> ampere_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionProblem> plain_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> ampere_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> plain_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                  const DeviceInfo& device);

// The global rows, after any family has done the ordinary ones. They take the Ampere path if `path` and their
// tensors allow it, and the workspace is enough for either.
size_t global_rows_workspace_size(const LongformerProblem& problem, const DeviceInfo& device);
size_t global_rows_workspace_size(const LongformerBackwardProblem& problem, const DeviceInfo& device);
void launch_global_rows(const Queue& queue, CudaPath path, const LongformerProblem& problem,
                        const TokenIndex& index, std::byte* workspace);
void launch_global_rows(const Queue& queue, CudaPath path, const LongformerBackwardProblem& problem,
                        const TokenIndex& index, std::byte* workspace);

// The forward's global rows wait for memory and its ordinary rows for arithmetic, so on the Hopper path they
// run side by side. This is how many multiprocessors the ordinary rows should leave free.
int multiprocessors_for_global_rows(const LongformerProblem& problem, const DeviceInfo& device,
                                    CudaPath path);

}  // namespace seqkern::cuda
