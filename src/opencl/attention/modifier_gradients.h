// The gradients of the mask and of the distance bias. See modifier_gradients.cl.
#pragma once

#include "opencl/attention/sweep.h"

namespace seqkern::opencl::attention {

// The floats of partial results that they need. They use them in turn, after the sweeps.
int64_t modifier_partials(const AttentionBackwardProblem& problem, const DeviceInfo& device);

// Makes those that are wanted.
void launch_modifier_gradients(const Queue& queue, const AttentionBackwardProblem& problem,
                               const Prepared& prepared);

}  // namespace seqkern::opencl::attention
