#pragma once

#include "backend/kernel.h"
#include "backend/matmul_problem.h"
#include "opencl/device.h"

namespace seqkern::opencl {

Kernel<MatmulProblem> select_kernel(const MatmulProblem& given, const DeviceInfo& device);
Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem);
Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& problem);

}  // namespace seqkern::opencl
