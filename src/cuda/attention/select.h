// The choice among attention's kernels. It is host code that touches no device.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// Throws BackendError for a type or size that no path takes. The plain path takes all others.
void check_support(const char* operator_name, const AttentionInputs& inputs);

// For a packed call whose short and long sequences need different kernels. The back end selects those.
Candidate<AttentionProblem> select_by_length(const Backend& backend, const AttentionProblem& problem);

// Each takes the fastest kernel up to `path`, and throws BackendError if there is none.
Kernel<AttentionProblem> select_kernel(const AttentionProblem& problem, const DeviceInfo& device,
                                       CudaPath path);
Kernel<AttentionBackwardProblem> select_kernel(const AttentionBackwardProblem& problem,
                                               const DeviceInfo& device, CudaPath path);
Kernel<MergeAttentionProblem> select_kernel(const MergeAttentionProblem& problem);

}  // namespace seqkern::cuda
