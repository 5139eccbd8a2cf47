#include "ops/checks.h"

#include <cmath>
#include <limits>

#include "core/philox.h"

namespace seqkern {

void check_shape(const Checker& check, const char* name, const Layout& found, const Dims& shape,
                 const char* why) {
  check.value(found.shape == shape, name, " has shape ", found.shape, ", expected ", shape, ", ", why);
}

void check_dtype(const Checker& check, const char* name, const Layout& found, DType dtype, const char* why) {
  check.type(found.dtype == dtype, name, " has type ", found.dtype, ", expected ", dtype, ", ", why);
}

void check_like(const Checker& check, const char* name, const std::optional<ConstTensor>& found,
                const Layout& model, const char* why) {
  if (!found) return;
  check_dtype(check, name, *found, model.dtype, why);
  check_shape(check, name, *found, model.shape, why);
}

void check_gradient(const Checker& check, const char* name, const std::optional<Tensor>& found,
                    const Layout& input) {
  check_like(check, name, found, input, "as its input");
}

void check_floating(const Checker& check, const char* name, const Layout& found) {
  check.type(is_floating(found.dtype), name, " has type ", found.dtype,
             ", expected float64, float32, float16 or bfloat16");
}

void check_integer(const Checker& check, const char* name, const Layout& found) {
  check.type(is_integer(found.dtype) || found.empty(), name, " has type ", found.dtype,
             ", expected an integer type");
}

void check_scale_range(const Checker& check, double scale, DType dtype) {
  const double largest =
      dtype == DType::kF64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  check.value(std::abs(scale) <= largest, "scale is ", scale, ", expected a finite number in the range of ",
              accumulator_of(dtype));
}

void check_probability(const Checker& check, const Scalar<float>& p, Device device) {
  if (p.address && device != Device{}) return;
  const DropoutRule rule({.p = p});
  check.value(rule.valid(), "dropout's p is ", rule.p, ", expected 0 to 1");
}

bool broadcasts_to(const Dims& shape, const Dims& target) {
  const int missing = target.rank() - shape.rank();
  if (missing < 0) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] != 1 && shape[axis] != target[missing + axis]) return false;
  }
  return true;
}

}  // namespace seqkern
