// The elementwise steps around products, where plain code is fast enough.
#pragma once

#include "backend/kernel.h"

namespace seqkern {

struct MatmulPartsProblem;
struct MatmulFlipProblem;

namespace cpu {

// For the parts of long sums, each of which stands for very many products.
Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem);
Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& problem);

}  // namespace cpu
}  // namespace seqkern
