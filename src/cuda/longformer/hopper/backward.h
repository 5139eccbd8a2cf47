// What the host hands to the backward kernels of Longformer's ordinary rows.
#pragma once

#include "cuda/attention/hopper/backward/arguments.h"
#include "cuda/longformer/companion.h"

namespace seqkern::cuda::hopper::backward {

// The keys that jobs share are those of the first gathered tile.
struct LongformerArguments : Arguments {
  TokenIndex tokens;
  Division division;
};

// For head sizes whose jobs have kMostJobKeys.
template <class T>
void launch_longformer(const Queue& queue, const LongformerArguments& arguments);

}  // namespace seqkern::cuda::hopper::backward
