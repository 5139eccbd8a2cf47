// A chunk's logits and their losses in one step, which spares the logits their trip through memory. Only for
// 16-bit operands, and a back end need not offer it.
#pragma once

#include "backend/loss_problem.h"
#include "backend/matmul_problem.h"

namespace seqkern {

// A gradient is known only once its whole row has been added up, so each row is left without a factor of its
// own, which the products that follow apply to their far smaller operand or result.
struct FusedLossProblem {
  static constexpr int64_t kPitchStep = 64;

  // The chunk's dense x times the weight's transpose. Its out is for the gradients, if they are wanted.
  MatmulProblem product;
  LossRowsProblem rows;  // Its logits are that out, and its pitch counts in their type.

  // Only with gradients.
  float* factors;
  void* narrow_factors;  // The same in x's type.
  void* x;               // The product's. Each row is multiplied by its factor.
};

}  // namespace seqkern
