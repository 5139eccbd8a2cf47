// A chunk's logits and their losses in one step, which spares the logits their trip through memory. Only for
// 16-bit operands, and a back end need not offer it.
#pragma once

#include <optional>

#include "backend/loss_problem.h"
#include "backend/matmul_problem.h"
#include "core/integers.h"

namespace seqkern {

// The sum over the chunks of a bf16 gradient, in that gradient itself and four more bits for each element.
// Each addition is in f32, and its rounding is a sixteenth of bf16's.
struct ShortTotals {
  // So many roundings are within 2^-6 at worst, and usually a third of the last one, to bf16.
  static constexpr int64_t kMostChunks = 64;

  static constexpr int64_t remainder_bytes(int64_t rows, int64_t columns) {
    return round_up(rows, 16) * round_up(columns, 16) / 2;
  }

  MatmulProblem product;  // Under one f32 scale on the device. Its out means nothing until the last chunk.
  void* remainders;
  bool is_first;
  bool is_last;
};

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

  std::optional<ShortTotals> dweight;  // If given, the step ends by adding the chunk to these.
};

}  // namespace seqkern
