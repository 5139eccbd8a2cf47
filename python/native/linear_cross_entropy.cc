#include "seqkern/linear_cross_entropy.h"

#include <string>

#include "call.h"
#include "fields.h"
#include "operators.h"
#include "ops/scaled_gradient.h"
#include "values.h"

namespace seqkern::python {
namespace {

using LossFields = Fields<"LINEAR_CROSS_ENTROPY">;

LinearCrossEntropyOptions read_options(const Checker& check, const LossFields& fields) {
  const std::string reduction = to_text({check, "reduction", fields["reduction"_field]});
  check.value(reduction == "mean" || reduction == "sum" || reduction == "none", "reduction is '", reduction,
              "', expected 'mean', 'sum' or 'none'");
  return {.logit_scale = to_real({check, "logit_scale", fields["logit_scale"_field]}),
          .softcap = to_optional_real({check, "softcap", fields["softcap"_field]}),
          .label_smoothing = to_real({check, "label_smoothing", fields["label_smoothing"_field]}),
          .ignore_index = to_integer({check, "ignore_index", fields["ignore_index"_field]}),
          .reduction = reduction == "mean"  ? Reduction::kMean
                       : reduction == "sum" ? Reduction::kSum
                                            : Reduction::kNone};
}

template <class Tensors>
Tensors read_inputs(Call& call, nb::handle x, nb::handle weight, const LossFields& fields) {
  Tensors tensors;
  tensors.x = call.input("x", x);
  tensors.weight = call.input("weight", weight);
  tensors.bias = call.optional_input("bias", fields["bias"_field]);
  const std::optional<ConstTensor> labels = call.small_table("labels", fields["labels"_field]);
  if (!labels) Named{call.check(), "labels", fields["labels"_field]}.fail_type("a list or an array");
  tensors.labels = *labels;
  return tensors;
}

// `wanted` has a flag for x, weight and bias. A bias that is absent has no gradient.
template <class Tensors>
nb::list make_gradients(Call& call, Tensors& tensors, nb::handle wanted, bool in_type_of_sums) {
  nb::list arrays;
  const auto make = [&](const std::optional<ConstTensor>& input) {
    Result result;
    if (input && nb::cast<bool>(wanted[arrays.size()])) {
      Layout layout = input->dense_like(input->shape);
      if (in_type_of_sums) layout.dtype = accumulator_of(layout.dtype);
      result = call.result(layout);
    }
    arrays.append(result.array);
    return result.tensor;
  };
  tensors.dx = make(tensors.x);
  tensors.dweight = make(tensors.weight);
  tensors.dbias = make(tensors.bias);
  return arrays;
}

// Whether a large gradient of the weight in bf16 needs no copy in f32.
bool spares_wide_copy(const Context& context, LinearCrossEntropyTensors tensors,
                      const LinearCrossEntropyOptions& options) {
  constexpr double kSmallCopy = 256 << 20;
  double copy = sizeof(float);
  for (const int64_t size : tensors.weight.shape) copy *= static_cast<double>(size);
  if (tensors.weight.dtype != DType::kBF16 || copy <= kSmallCopy) return false;
  tensors.dweight = Tensor(nullptr, tensors.weight.dense_like(tensors.weight.shape));
  return static_cast<double>(LinearCrossEntropyPlan(context, tensors, options).workspace_size()) < copy;
}

// Gives the loss, and then gradients in the type of sums, so that none underflows before it is scaled. bf16
// has the range too, but rounds twice, so with `may_be_narrow` it is taken where it saves much memory.
nb::list forward(nb::handle x, nb::handle weight, nb::handle wanted, const nb::tuple& tuple,
                 bool may_be_narrow) {
  const LossFields fields(tuple);
  Call call("linear_cross_entropy", fields["backend"_field], Derivative::kExists);
  auto tensors = read_inputs<LinearCrossEntropyTensors>(call, x, weight, fields);
  const LinearCrossEntropyOptions options = read_options(call.check(), fields);
  const Dims shape = options.reduction == Reduction::kNone ? tensors.labels.shape : Dims{};
  const Result loss = call.result(Layout::dense(accumulator_of(tensors.x.dtype), shape));
  tensors.loss = *loss.tensor;
  const bool is_narrow =
      may_be_narrow && nb::cast<bool>(wanted[1]) && spares_wide_copy(call.context(), tensors, options);
  nb::list results = make_gradients(call, tensors, wanted, !is_narrow);
  call.run(linear_cross_entropy, tensors, options);
  results.insert(0, loss.array);
  return results;
}

nb::list backward(nb::handle dloss, nb::handle x, nb::handle weight, nb::handle wanted,
                  const nb::tuple& tuple) {
  const LossFields fields(tuple);
  Call call("linear_cross_entropy_backward", fields["backend"_field]);
  auto tensors = read_inputs<LinearCrossEntropyBackwardTensors>(call, x, weight, fields);
  const LinearCrossEntropyOptions options = read_options(call.check(), fields);
  const double number = is_vector(dloss) ? 0 : to_real({call.check(), "dloss", dloss});
  tensors.dloss = is_vector(dloss) ? call.input("dloss", dloss) : ConstTensor(&number, DType::kF64, {});
  nb::list gradients = make_gradients(call, tensors, wanted, false);
  call.run(linear_cross_entropy_backward, tensors, options);
  return gradients;
}

// Of a gradient that `forward` has made. Without a type it is scaled in place.
nb::object scale(nb::handle gradient, nb::handle dloss, nb::handle dtype) {
  Call call("linear_cross_entropy_backward", nb::none());
  const ConstTensor source = call.input("gradient", gradient);
  Layout layout = source;
  layout.dtype = to_optional_dtype(dtype).value_or(source.dtype);
  const Result out = dtype.is_none() ? call.result("gradient", gradient) : call.result(layout);
  call.run(scale_gradient, ScaledGradientTensors{source, call.input("dloss", dloss), *out.tensor});
  return out.array;
}

}  // namespace

void bind_linear_cross_entropy(nb::module_& module) {
  define_operator(module, "linear_cross_entropy", forward);
  define_operator(module, "linear_cross_entropy_backward", backward);
  define_operator(module, "scale_gradient", scale);
}

}  // namespace seqkern::python
