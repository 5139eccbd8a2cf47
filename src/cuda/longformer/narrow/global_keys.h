#pragma once

#include "cuda/longformer/hopper/backward.h"

namespace seqkern::cuda::hopper::narrow {

// Goes ahead of the main kernel of Longformer's backward, in the one pass over dout and out that it needs
// anyway. Writes the rows' statistics, and starts the sums of dq with what an item's few global keys give, or
// with zeros. Adds those keys' gradients to the sums of dk and dv.
void differentiate_global_keys(const Queue& queue, const backward::LongformerArguments& main);

}  // namespace seqkern::cuda::hopper::narrow
