#pragma once

#include "backend/attention_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// Adds up what a family's backward has left in problem.sink_gradients, in a fixed order.
void sum_sink_gradients(const Queue& queue, const AttentionBackwardProblem& problem);

}  // namespace seqkern::cuda
