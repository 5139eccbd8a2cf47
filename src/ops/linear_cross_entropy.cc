// The linear cross-entropy, forward and backward: its checks. loss_chunks.h has its steps.
#include "seqkern/linear_cross_entropy.h"

#include <array>
#include <cfloat>
#include <cmath>
#include <sstream>
#include <string>

#include "ops/checks.h"
#include "ops/loss_chunks.h"
#include "ops/plan.h"

namespace seqkern {
namespace {

using Options = LinearCrossEntropyOptions;

template <class Tensors>
auto arguments_of(const Tensors& tensors, const Argument& loss) {
  return std::to_array<Argument>({{"x", Argument::kInput, tensors.x},
                                  {"weight", Argument::kInput, tensors.weight},
                                  {"labels", Argument::kSmallInput, tensors.labels},
                                  {"bias", Argument::kInput, tensors.bias},
                                  loss,
                                  {"dx", Argument::kOutput, tensors.dx},
                                  {"dweight", Argument::kOutput, tensors.dweight},
                                  {"dbias", Argument::kOutput, tensors.dbias}});
}

template <class Tensors>
LinearLoss call_of(const Tensors& tensors, const Options& options) {
  return {tensors.x,  tensors.weight,  tensors.labels, tensors.bias,
          tensors.dx, tensors.dweight, tensors.dbias,  options};
}

void check_options(const Checker& check, const Options& options) {
  check.value(std::abs(options.logit_scale) <= FLT_MAX, "logit_scale is ", options.logit_scale,
              ", expected a finite number in the range of float32");
  const double cap = options.softcap.value_or(1);
  check.value(cap >= FLT_MIN && cap <= FLT_MAX, "softcap is ", cap,
              ", expected a positive number in the range of float32");
  check.value(options.label_smoothing >= 0 && options.label_smoothing <= 1, "label_smoothing is ",
              options.label_smoothing, ", expected 0 to 1");
  check.value(options.reduction <= Reduction::kNone, "reduction is ", static_cast<int>(options.reduction),
              ", expected a mean, a sum or none");
}

// It has the type of `model`, or that of sums over it.
void check_like_or_wider(const Checker& check, const char* name, const std::optional<ConstTensor>& found,
                         const Layout& model, const char* why) {
  Layout expected = model;
  if (found && found->dtype == accumulator_of(model.dtype)) expected.dtype = found->dtype;
  check_like(check, name, found, expected, why);
}

void check_call(const Checker& check, const LinearLoss& call) {
  const Layout& x = call.x;
  const Layout& weight = call.weight;
  check_floating(check, "x", x);
  check_dtype(check, "weight", weight, x.dtype, "as x");
  check.value(x.rank() > 0, "x is a scalar, expected (..., channels)");
  check.value(weight.rank() == 2 && weight.size(1) == x.size(x.rank() - 1), "weight has shape ", weight.shape,
              ", expected (classes, ", x.size(x.rank() - 1), "), with the channels of x");
  check_integer(check, "labels", call.labels);
  check_shape(check, "labels", call.labels, Dims(std::span(x.shape.begin(), x.rank() - 1)),
              "one for each token of x");
  check_like_or_wider(check, "bias", call.bias, Layout::dense(x.dtype, {weight.size(0)}),
                      "to go with weight");
  check.value(call.bias || !call.dbias, "dbias is given, expected a bias with it");
  check_like_or_wider(check, "dx", call.dx, x, "as its input");
  check_like_or_wider(check, "dweight", call.dweight, weight, "as its input");
  if (call.bias) check_like_or_wider(check, "dbias", call.dbias, *call.bias, "as its input");
  check_options(check, call.options);
}

Dims shape_of_loss(const Layout& labels, const Options& options) {
  return options.reduction == Reduction::kNone ? labels.shape : Dims{};
}

// Its index in each dimension.
std::string name_of_token(const Dims& shape, int64_t token) {
  if (shape.rank() < 2) return std::to_string(token);
  Dims place = shape;
  for (int axis = shape.rank() - 1; axis >= 0; token /= shape[axis--]) place[axis] = token % shape[axis];
  return (std::ostringstream() << place).str();
}

// Returns how many tokens take a row.
int64_t check_labels(const Checker& check, const LinearLoss& call) {
  const LossLabels labels = labels_of(call);
  if (!labels.values.on_host) return labels.tokens;
  int64_t kept = 0;
  for (int64_t token = 0; token < labels.tokens; ++token) {
    const int64_t label = labels.row_of(token).label;
    if (label == LossRow::kOutside) {
      check.fail<ValueError>("labels has ", labels.values.integer(labels.axes.offset(token)), " for token ",
                             name_of_token(call.labels.shape, token), ", expected a class in [0, ",
                             labels.classes, ") or ignore_index, ", labels.ignore_index);
    }
    kept += label == LossRow::kIgnored ? 0 : 1;
  }
  return kept;
}

// Unlike a plan, which goes by the layouts, it reads the labels before it chooses kernels.
template <class Tensors>
void run_with_labels(const Backend& backend, const Tensors& tensors, const Options& options,
                     const WorkspaceSource& source) {
  using Op = Operator<Tensors>;
  const auto arguments = Op::arguments(tensors);
  check_layouts(Op::kCheck, arguments, backend.device());
  Op::check(tensors, options);
  check_memory(Op::kCheck, arguments, backend);
  const LinearLoss call = Op::reduce(tensors, options);
  if (Op::is_empty(call)) return trace(Op::kCheck, arguments, kEmptyKernelName);
  const int64_t tokens = check_labels(Op::kCheck, call);
  const LossKernels kernels(backend, call, tokens);
  const CallWorkspace workspace(Op::kCheck, arguments, backend, kernels.workspace_size(), source);
  trace(Op::kCheck, arguments, kernels.name());
  kernels.run(backend, call, tokens, workspace.data());
}

}  // namespace

template <>
struct Kernel<LinearLoss> {
  const char* name;
  size_t workspace_size;
  LossKernels steps;
};

struct LinearLossOperator : OperatorDefaults<LinearLoss> {
  static bool is_empty(const LinearLoss& call) {
    return !call.loss && !call.dx && !call.dweight && !call.dbias;
  }

  static Kernel<LinearLoss> select(const Backend& backend, const LinearLoss& call) {
    const LossKernels steps(backend, call, labels_of(call).tokens);
    return {steps.name(), steps.workspace_size(), steps};
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<LinearLoss>& kernel, const LinearLoss& call, std::byte* workspace) {
    const int64_t tokens = check_labels(check, call);
    trace(check, arguments, kernel.name);
    kernel.steps.run(backend, call, tokens, workspace);
  }
};

template <>
struct Operator<LinearCrossEntropyTensors> : LinearLossOperator {
  static constexpr Checker kCheck{"linear_cross_entropy"};

  static auto arguments(const LinearCrossEntropyTensors& tensors) {
    return arguments_of(tensors, {"loss", Argument::kOutput, tensors.loss});
  }

  static void check(const LinearCrossEntropyTensors& tensors, const Options& options) {
    check_call(kCheck, call_of(tensors, options));
    check_dtype(kCheck, "loss", tensors.loss, accumulator_of(tensors.x.dtype), "the type of sums of x");
    check_shape(kCheck, "loss", tensors.loss, shape_of_loss(tensors.labels, options), "by the reduction");
  }

  static LinearLoss reduce(const LinearCrossEntropyTensors& tensors, const Options& options) {
    LinearLoss call = call_of(tensors, options);
    call.loss = tensors.loss;
    return call;
  }
};

template <>
struct Operator<LinearCrossEntropyBackwardTensors> : LinearLossOperator {
  static constexpr Checker kCheck{"linear_cross_entropy_backward"};

  static auto arguments(const LinearCrossEntropyBackwardTensors& tensors) {
    const Argument::Role role = tensors.dloss.rank() == 0 ? Argument::kSmallInput : Argument::kInput;
    return arguments_of(tensors, {"dloss", role, tensors.dloss});
  }

  static void check(const LinearCrossEntropyBackwardTensors& tensors, const Options& options) {
    check_call(kCheck, call_of(tensors, options));
    check_floating(kCheck, "dloss", tensors.dloss);
    if (tensors.dloss.rank() > 0)
      check_shape(kCheck, "dloss", tensors.dloss, shape_of_loss(tensors.labels, options), "as the loss");
  }

  static LinearLoss reduce(const LinearCrossEntropyBackwardTensors& tensors, const Options& options) {
    LinearLoss call = call_of(tensors, options);
    call.dloss = tensors.dloss;
    return call;
  }
};

template class SEQKERN_API Plan<LinearCrossEntropyTensors, LinearCrossEntropyOptions>;
template class SEQKERN_API Plan<LinearCrossEntropyBackwardTensors, LinearCrossEntropyOptions>;

void linear_cross_entropy(const Context& context, const LinearCrossEntropyTensors& tensors,
                          const LinearCrossEntropyOptions& options, const WorkspaceSource& source) {
  run_with_labels(context.backend(), tensors, options, source);
}

void linear_cross_entropy_backward(const Context& context, const LinearCrossEntropyBackwardTensors& tensors,
                                   const LinearCrossEntropyOptions& options, const WorkspaceSource& source) {
  run_with_labels(context.backend(), tensors, options, source);
}

}  // namespace seqkern
