// From the sums of a gradient to its tensor.
#pragma once

#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/scheduler.h"

namespace seqkern::cuda {

inline constexpr int kRoundedRows = 64;

// The works of round_gradient.
Schedule rounding_schedule(Scheduler& scheduler, const AttentionInputs& inputs, Side side);

// Writes f16 or bf16 rows that start on 16 bytes and have adjacent channels. Those of queries also take the
// scale, and are NaN for a sequence that is not valid.
void round_gradient(const Queue& queue, const AttentionInputs& inputs, Side side, const Schedule& schedule,
                    const GradientSums& sums, const HeadsView& gradient);

}  // namespace seqkern::cuda
