// Finishes a gradient that a forward has made, once the loss's own gradient is known.
#pragma once

#include "seqkern/context.h"
#include "seqkern/tensor.h"

namespace seqkern {

struct ScaledGradientTensors {
  ConstTensor gradient;  // Its elements fill their memory, in any order.
  ConstTensor dloss;     // One value in the type of sums, on the same device.
  Tensor out;            // With the same shape and strides, in any floating type. It may be the gradient.
};

// out = dloss * gradient, rounded once.
void scale_gradient(const Context& context, const ScaledGradientTensors& tensors);

}  // namespace seqkern
