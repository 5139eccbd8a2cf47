#pragma once

#include "backend/kernel.h"
#include "backend/loss_problem.h"
#include "seqkern/cuda.h"

namespace seqkern::cuda {

Kernel<LossWeightsProblem> select_kernel(const LossWeightsProblem& problem);
Kernel<LossRowsProblem> select_kernel(const LossRowsProblem& problem, CudaPath path);
Kernel<RowCopyProblem> select_kernel(const RowCopyProblem& problem);

}  // namespace seqkern::cuda
