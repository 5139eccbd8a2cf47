#pragma once

#include "backend/ctc_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

Kernel<CtcLossProblem> select_kernel(const CtcLossProblem& problem);
Kernel<CtcAlignProblem> select_kernel(const CtcAlignProblem& problem);
Kernel<CtcDecodeProblem> select_kernel(const CtcDecodeProblem& problem);

}  // namespace seqkern::cuda
