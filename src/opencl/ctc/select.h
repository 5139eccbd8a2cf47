#pragma once

#include "backend/ctc_problem.h"
#include "backend/kernel.h"
#include "opencl/device.h"

namespace seqkern::opencl {

Kernel<CtcLossProblem> select_kernel(const CtcLossProblem& problem, const DeviceInfo& device);
Kernel<CtcAlignProblem> select_kernel(const CtcAlignProblem& problem, const DeviceInfo& device);
Kernel<CtcDecodeProblem> select_kernel(const CtcDecodeProblem& problem, const DeviceInfo& device);

}  // namespace seqkern::opencl
