// Checks of types, shapes and numbers that several operators make.
#pragma once

#include <optional>

#include "core/checker.h"
#include "seqkern/dropout.h"
#include "seqkern/tensor.h"

namespace seqkern {

// `why` ends the message, as in "expected float32, as q".
void check_shape(const Checker& check, const char* name, const Layout& found, const Dims& shape,
                 const char* why);
void check_dtype(const Checker& check, const char* name, const Layout& found, DType dtype, const char* why);

// The type and the shape of `model`, for a tensor that is present.
void check_like(const Checker& check, const char* name, const std::optional<ConstTensor>& found,
                const Layout& model, const char* why);
void check_gradient(const Checker& check, const char* name, const std::optional<Tensor>& found,
                    const Layout& input);

void check_floating(const Checker& check, const char* name, const Layout& found);
// An empty tensor passes: an array made of empty lists has whatever type its library prefers.
void check_integer(const Checker& check, const char* name, const Layout& found);

// A scale is applied in the accumulator's type of `dtype`, and must be a number there.
void check_scale_range(const Checker& check, double scale, DType dtype);

// Does nothing for a p in the memory of a device other than the host.
void check_probability(const Checker& check, const Scalar<float>& p, Device device);

// Under NumPy's rules, and without making `target` larger.
bool broadcasts_to(const Dims& shape, const Dims& target);

}  // namespace seqkern
