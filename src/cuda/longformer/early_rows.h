#pragma once

#include "cuda/longformer/passes.h"

namespace seqkern::cuda::longformer {

// As launch_forward for a 16-bit kDecode pass, but it runs beside the Hopper kernel of the ordinary rows that
// was launched just before. It must write slots only, as that kernel writes all of the result.
void launch_early_forward(const Queue& queue, const mma::Variant& variant,
                          const mma::ForwardParameters& parameters, const TokenPass& pass);

}  // namespace seqkern::cuda::longformer
