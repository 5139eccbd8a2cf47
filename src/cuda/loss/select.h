#pragma once

#include "backend/fused_loss_problem.h"
#include "cuda/candidate.h"
#include "seqkern/cuda.h"

namespace seqkern::cuda {

Kernel<LossWeightsProblem> select_kernel(const LossWeightsProblem& problem);
Kernel<LossRowsProblem> select_kernel(const LossRowsProblem& problem, CudaPath path);
Kernel<RowCopyProblem> select_kernel(const RowCopyProblem& problem);
Candidate<FusedLossProblem> offer_kernel(const FusedLossProblem& problem, const DeviceInfo& device,
                                         CudaPath path);

}  // namespace seqkern::cuda
