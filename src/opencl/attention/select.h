#pragma once

#include "backend/attention_problem.h"
#include "backend/kernel.h"
#include "opencl/device.h"

namespace seqkern::opencl {

Kernel<AttentionProblem> select_kernel(const AttentionProblem& problem, const DeviceInfo& device);
Kernel<AttentionBackwardProblem> select_kernel(const AttentionBackwardProblem& problem,
                                               const DeviceInfo& device);
Kernel<MergeAttentionProblem> select_kernel(const MergeAttentionProblem& problem);

}  // namespace seqkern::opencl
