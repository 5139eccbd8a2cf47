#pragma once

#include "backend/kernel.h"
#include "backend/matmul_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// Only cuBLASLt and Hopper's kernel do, and only by what out held.
bool shifts_results(const MatmulProblem& problem, const DeviceInfo& device, CudaPath path);

// The fastest kernel on `path` or below. cuBLASLt is considered only on the device's best path.
Kernel<MatmulProblem> select_kernel(const MatmulProblem& problem, const DeviceInfo& device, CudaPath path);
Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem);
Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& problem);

}  // namespace seqkern::cuda
