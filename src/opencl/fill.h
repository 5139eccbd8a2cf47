#pragma once

#include "opencl/queue.h"

namespace seqkern::opencl {

// Sets every element of a floating tensor of rank 4 or less.
void fill(const Queue& queue, const Tensor& tensor, float value);

}  // namespace seqkern::opencl
