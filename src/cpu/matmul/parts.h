// Adds the parts of long sums. Each stands for so many products that plain code is fast enough.
#pragma once

#include "backend/kernel.h"

namespace seqkern {

struct MatmulPartsProblem;

namespace cpu {

Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem);

}  // namespace cpu
}  // namespace seqkern
