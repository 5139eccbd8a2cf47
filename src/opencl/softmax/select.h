#pragma once

#include "backend/kernel.h"
#include "backend/softmax_problem.h"
#include "opencl/device.h"

namespace seqkern::opencl {

// Each throws BackendError for f64 on a device that has none.
Kernel<SoftmaxProblem> select_kernel(const SoftmaxProblem& problem, const DeviceInfo& device);
Kernel<SoftmaxBackwardProblem> select_kernel(const SoftmaxBackwardProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::opencl
