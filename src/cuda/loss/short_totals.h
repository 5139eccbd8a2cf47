// The product that adds a chunk to ShortTotals, on Hopper.
#pragma once

#include "backend/fused_loss_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda::loss {

bool can_add_to(const ShortTotals& totals);
void add_to(const Queue& queue, const ShortTotals& totals);

}  // namespace seqkern::cuda::loss
