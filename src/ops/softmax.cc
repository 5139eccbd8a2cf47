// Softmax, forward and backward: its checks, and its reduction to a problem.
#include "seqkern/softmax.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "backend/softmax_problem.h"
#include "ops/checks.h"
#include "ops/plan.h"
#include "ops/reduction.h"
#include "ops/softmax_layout.h"
#include "ops/softmax_post_ops.h"

namespace seqkern {
namespace {

void check_storable(const Checker& check, const char* name, DType dtype) {
  check.type(is_floating(dtype) || dtype == DType::kI8 || dtype == DType::kU8, name, " has type ", dtype,
             ", expected float64, float32, float16, bfloat16, int8 or uint8");
}

void check_scale_number(const Checker& check, const char* name, double value, bool divides) {
  check.value(std::isfinite(value), name, " is ", value, ", expected a finite number");
  check.value(!divides || value != 0, name, " is 0, expected a number to divide by");
}

void check_scale(const Checker& check, const char* name, double value,
                 const std::optional<ConstTensor>& tensor, bool divides = false) {
  check_scale_number(check, name, value, divides);
  if (!tensor) return;
  check.value(value == 1, name, " is given as ", value, " and as a tensor, expected only one");
  check_floating(check, name, *tensor);
  for (const int64_t size : tensor->shape) {
    check.value(size == 1, name, " has shape ", tensor->shape, ", expected one element");
  }
}

void check_options(const Checker& check, const SoftmaxScales& scales, const SoftmaxOptions& options) {
  check_scale(check, "logit_scale", options.logit_scale, scales.logit);
  check_scale(check, "src_scale", options.src_scale, scales.src);
  check_scale(check, "dst_scale", options.dst_scale, scales.dst, true);
  if (options.dropout && !options.dropout->p.address) check_probability(check, options.dropout->p, Device{});
}

SoftmaxScale reduce_scale(double value, const std::optional<ConstTensor>& tensor) {
  return tensor ? SoftmaxScale{1, with_address(*tensor).data, tensor->dtype} : SoftmaxScale{value};
}

// All but the geometry.
void reduce_common(const ConstTensor& source, const Tensor& result, const SoftmaxScales& scales,
                   const SoftmaxOptions& options, SoftmaxCommon& problem) {
  problem.source = with_address(source).data;
  problem.result = with_address(result).data;
  problem.source_type = source.dtype;
  problem.result_type = result.dtype;
  problem.log = options.log;
  problem.logit_scale = reduce_scale(options.logit_scale, scales.logit);
  problem.src_scale = reduce_scale(options.src_scale, scales.src);
  problem.dst_scale = reduce_scale(options.dst_scale, scales.dst);
  problem.in_f64 = source.dtype == DType::kF64 || result.dtype == DType::kF64 ||
                   (!problem.has_scales_in_memory() && problem.has_extreme_scales());
  problem.dropout = options.dropout.value_or(Dropout{});
  problem.has_dropout = may_drop(problem.dropout);
}

void check_operand(const Checker& check, size_t index, const PostOp& post_op, const Layout& operand,
                   const Dims& shape) {
  if (operand.dtype != DType::kBool) check_storable(check, "a post-op's operand", operand.dtype);
  check.value(broadcasts_to(operand.shape, shape), "the operand of post-op ", index, " (",
              kPostOpForms[post_op.kind].name, ") has shape ", operand.shape,
              ", expected one that broadcasts to ", shape);
}

void check_post_ops(const Checker& check, const SoftmaxTensors& tensors, const SoftmaxOptions& options) {
  check.value(options.post_ops.size() <= kMaxPostOps, "post_ops has ", options.post_ops.size(),
              " items, expected at most ", kMaxPostOps);
  size_t used = 0;
  for (size_t index = 0; index < options.post_ops.size(); ++index) {
    const PostOp& post_op = options.post_ops[index];
    check_post_op(check, index, post_op);
    if (!takes_operand(post_op)) continue;
    if (used < tensors.operands.size()) {
      check_operand(check, index, post_op, tensors.operands[used], logical_shape(tensors.x, options));
    }
    ++used;
  }
  check.value(tensors.operands.size() == used, "operands has ", tensors.operands.size(),
              " tensors, expected ", used, ", one for each binary post-op without an alpha");
}

// A problem whose scales, if they are in memory, have yet to say whether its arithmetic is f32 or f64.
template <class AnyProblem>
struct Undecided : AnyProblem {
  bool needs_twin() const { return !this->in_f64 && this->has_scales_in_memory(); }

  AnyProblem twin(bool wide) const {
    AnyProblem problem = *this;
    problem.in_f64 = wide;
    problem.has_twin = true;
    return problem;
  }
};

}  // namespace

template <class AnyProblem>
struct Kernel<Undecided<AnyProblem>> {
  const char* name;
  size_t workspace_size;
  std::array<Kernel<AnyProblem>, 2> twins;  // In f32 and in f64, or else only one.
};

namespace {

template <class AnyProblem>
struct SoftmaxOperator : OperatorDefaults<Undecided<AnyProblem>> {
  using Problem = Undecided<AnyProblem>;

  static Kernel<Problem> select(const Backend& backend, const Problem& problem) {
    const auto first = backend.select(problem);
    const auto second = problem.needs_twin() ? backend.select(problem.twin(true)) : Kernel<AnyProblem>{};
    return {first.name, std::max(first.workspace_size, second.workspace_size), {first, second}};
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<Problem>& kernel, const Problem& problem, std::byte* workspace) {
    trace(check, arguments, kernel.name);
    if (!problem.needs_twin()) return kernel.twins[0].run(backend, problem, workspace);
    for (const bool wide : {false, true}) {
      const AnyProblem twin = problem.twin(wide);
      if (backend.device() != Device{} || !twin.is_left_to_twin())
        kernel.twins[wide ? 1 : 0].run(backend, twin, workspace);
    }
  }

  // Numbers that are given by address can be checked where that is the host's.
  static void check_values(const Checker& check, const SoftmaxCommon& problem, Device device) {
    if (device != Device{}) return;
    check_scale_number(check, "logit_scale", problem.logit_scale.fetch(), false);
    check_scale_number(check, "src_scale", problem.src_scale.fetch(), false);
    check_scale_number(check, "dst_scale", problem.dst_scale.fetch(), true);
    check_probability(check, problem.dropout.p, device);
  }

  static bool is_empty(const SoftmaxCommon& problem) { return problem.geometry.rows == 0; }
};

}  // namespace

template <>
struct Operator<SoftmaxTensors> : SoftmaxOperator<SoftmaxProblem> {
  static constexpr Checker kCheck{"softmax"};

  // Always as many, so that those of a plan and of its run pair up.
  static auto arguments(const SoftmaxTensors& tensors) {
    const auto operand = [&tensors](size_t index) {
      constexpr const char* kName = "a post-op's operand";
      return index < tensors.operands.size() ? Argument(kName, Argument::kInput, tensors.operands[index])
                                             : Argument(kName, Argument::kInput);
    };
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{Argument("x", Argument::kInput, tensors.x).in_place(),
                        Argument("out", Argument::kOutput, tensors.out).in_place(),
                        Argument("dropout's mask", Argument::kOutput, tensors.mask),
                        Argument("logit_scale", Argument::kInput, tensors.scales.logit),
                        Argument("src_scale", Argument::kInput, tensors.scales.src),
                        Argument("dst_scale", Argument::kInput, tensors.scales.dst),
                        operand(kIndex)...};
    }
    (std::make_index_sequence<kMaxPostOps>{});
  }

  static void check(const SoftmaxTensors& tensors, const SoftmaxOptions& options) {
    check_storable(kCheck, "x", tensors.x.dtype);
    check_softmax_layout(kCheck, "x", tensors.x, options);
    check_storable(kCheck, "out", tensors.out.dtype);
    check_shape(kCheck, "out", tensors.out, tensors.x.shape, "as x");
    check_options(kCheck, tensors.scales, options);
    check_post_ops(kCheck, tensors, options);
    if (!tensors.mask) return;
    kCheck.value(options.dropout.has_value(), "a mask is given without dropout, expected both or neither");
    check_dtype(kCheck, "dropout's mask", *tensors.mask, DType::kU8, "1 for kept and 0 for dropped");
    check_shape(kCheck, "dropout's mask", *tensors.mask, tensors.x.shape, "as x");
  }

  static Problem reduce(const SoftmaxTensors& tensors, const SoftmaxOptions& options) {
    Problem problem;
    reduce_common(tensors.x, tensors.out, tensors.scales, options, problem);
    problem.inf_as_zero = options.inf_as_zero;
    if (tensors.mask) {
      problem.has_dropout = true;
      problem.mask = static_cast<uint8_t*>(with_address(*tensors.mask).data);
    }
    std::array<SoftmaxOperand, kMaxPostOps> operands;
    size_t used = 0;
    for (const PostOp& given : options.post_ops) {
      const PostOpForm& form = kPostOpForms[given.kind];
      SoftmaxPostOp& post_op = problem.post_ops[problem.post_op_count++];
      post_op.kind = given.kind;
      post_op.alpha = given.alpha.value_or(form.alpha.value_or(0));
      post_op.beta = given.beta.value_or(form.beta.value_or(0));
      if (!takes_operand(given)) continue;
      const ConstTensor& operand = tensors.operands[used];
      post_op.dtype = operand.dtype == DType::kBool ? DType::kU8 : operand.dtype;
      post_op.operand = with_address(operand).data;
      operands[used++] = {&post_op, &operand};
    }
    const Layout* mask = tensors.mask ? &*tensors.mask : nullptr;
    problem.geometry = softmax_geometry({&tensors.x, nullptr, &tensors.out, mask, problem.has_dropout},
                                        options, std::span(operands).first(used));
    return problem;
  }
};

template <>
struct Operator<SoftmaxBackwardTensors> : SoftmaxOperator<SoftmaxBackwardProblem> {
  static constexpr Checker kCheck{"softmax_backward"};

  static auto arguments(const SoftmaxBackwardTensors& tensors) {
    return std::array{Argument("dy", Argument::kInput, tensors.dy).in_place(),
                      Argument("y", Argument::kInput, tensors.y).in_place(),
                      Argument("out", Argument::kOutput, tensors.dx).in_place(),
                      Argument("logit_scale", Argument::kInput, tensors.scales.logit),
                      Argument("src_scale", Argument::kInput, tensors.scales.src),
                      Argument("dst_scale", Argument::kInput, tensors.scales.dst)};
  }

  static void check(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options) {
    check_floating(kCheck, "dy", tensors.dy);
    check_floating(kCheck, "y", tensors.y);
    check_floating(kCheck, "out", tensors.dx);
    check_softmax_layout(kCheck, "dy", tensors.dy, options);
    check_shape(kCheck, "y", tensors.y, tensors.dy.shape, "as dy");
    check_shape(kCheck, "out", tensors.dx, tensors.dy.shape, "as dy");
    check_options(kCheck, tensors.scales, options);
    kCheck.value(options.post_ops.empty(), "post_ops has ", options.post_ops.size(),
                 " items, expected none: they have no gradient");
  }

  static Problem reduce(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options) {
    Problem problem;
    reduce_common(tensors.y, tensors.dx, tensors.scales, options, problem);
    problem.gradient = with_address(tensors.dy).data;
    problem.gradient_type = tensors.dy.dtype;
    problem.in_f64 |= tensors.dy.dtype == DType::kF64;
    problem.geometry =
        softmax_geometry({&tensors.y, &tensors.dy, &tensors.dx, nullptr, problem.has_dropout}, options);
    return problem;
  }
};

template class SEQKERN_API Plan<SoftmaxTensors, SoftmaxOptions>;
template class SEQKERN_API Plan<SoftmaxBackwardTensors, SoftmaxOptions>;

void softmax(const Context& context, const SoftmaxTensors& tensors, const SoftmaxOptions& options) {
  run_once(context.backend(), tensors, options);
}

void softmax_backward(const Context& context, const SoftmaxBackwardTensors& tensors,
                      const SoftmaxOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
