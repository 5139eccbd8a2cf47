#pragma once

#include "backend/kernel.h"
#include "backend/longformer_problem.h"
#include "opencl/device.h"

namespace seqkern::opencl {

Kernel<LongformerProblem> select_kernel(const LongformerProblem& problem, const DeviceInfo& device);
Kernel<LongformerBackwardProblem> select_kernel(const LongformerBackwardProblem& problem,
                                                const DeviceInfo& device);

}  // namespace seqkern::opencl
