// The choice of softmax's kernels and tiles. It is host code that touches no device.
#pragma once

#include "backend/softmax_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

Kernel<SoftmaxProblem> select_kernel(const SoftmaxProblem& problem, const DeviceInfo& device, CudaPath path);
Kernel<SoftmaxBackwardProblem> select_kernel(const SoftmaxBackwardProblem& problem, const DeviceInfo& device,
                                             CudaPath path);

}  // namespace seqkern::cuda
