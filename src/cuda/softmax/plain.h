// Kernels for plain problems (gpu::is_plain) on aligned tensors whose rows fit in registers. The general
// kernels' set-up and passes would cost short rows, or a few long ones, more than their arithmetic.
#pragma once

#include "backend/softmax_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda::softmax {

// Rows of at most 32 whole vectors.
template <class Problem>
Candidate<Problem> short_rows(const Problem& problem);

// The forward of rows of whole vectors, from 2 to 64 KiB, or on Hopper to 1 MiB.
Candidate<SoftmaxProblem> long_rows(const SoftmaxProblem& problem, const DeviceInfo& device, CudaPath path);

// Dense tensors, in which a few slabs of (axis, inner dimensions) fit in shared memory.
template <class Problem>
Candidate<Problem> slabs(const Problem& problem);

}  // namespace seqkern::cuda::softmax
