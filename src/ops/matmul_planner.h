// Reduces a matmul, or one of its gradients, to the fewest loops. The arguments have been checked.
#pragma once

#include <optional>

#include "backend/matmul_problem.h"
#include "seqkern/matmul.h"

namespace seqkern {

// Each gives nothing for a result that is absent or empty.
std::optional<MatmulProblem> plan_matmul(const MatmulTensors& tensors, const MatmulOptions& options);
std::optional<MatmulProblem> plan_dx(const MatmulBackwardTensors& tensors, const MatmulOptions& options);
std::optional<MatmulProblem> plan_dy(const MatmulBackwardTensors& tensors, const MatmulOptions& options);

// Its x is left to the caller: a single 1 in dout's type, on the device.
std::optional<MatmulProblem> plan_dbias(const MatmulBackwardTensors& tensors);

// Restores what MatmulProblem promises of its axes, after some were cut or added.
MatmulProblem with_fewest_loops(MatmulProblem problem);

}  // namespace seqkern
