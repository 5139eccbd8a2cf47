// The three CTC operators.
#include "seqkern/ctc.h"

#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/integers.h"
#include "ops/checks.h"
#include "ops/ctc_inputs.h"
#include "ops/plan.h"

namespace seqkern {
namespace {

template <class Tensors, class... Results>
auto arguments_of(const Tensors& tensors, const Results&... results) {
  return std::to_array<Argument>({{"logits", Argument::kInput, tensors.logits},
                                  {"labels", Argument::kSmallInput, tensors.labels.values},
                                  {"the labels' indices", Argument::kSmallInput, tensors.labels.indices},
                                  {"input_lengths", Argument::kSmallInput, tensors.input_lengths},
                                  {"label_lengths", Argument::kSmallInput, tensors.labels.lengths},
                                  results...});
}

void check_real_per_item(const Checker& check, const char* name, const Layout& found, const Layout& logits) {
  check_dtype(check, name, found, accumulator_of(logits.dtype), "the type of sums of logits");
  check_shape(check, name, found, {logits.size(1)}, "one per item of logits");
}

void check_classes(const Checker& check, const char* name, const Layout& found, const Layout& logits) {
  check_dtype(check, name, found, DType::kI32, "the type of classes");
  check_shape(check, name, found, {logits.size(1), logits.size(0)}, "the items and frames of logits");
}

template <class Value = void>
PerItem<Value> per_item(const Tensor& tensor) {
  return {static_cast<Value*>(tensor.data), tensor.strides[0]};
}

template <class Value = void>
PerFrame<Value> per_frame(const Tensor& tensor) {
  return {static_cast<Value*>(with_address(tensor).data), tensor.strides[0], tensor.strides[1]};
}

template <class Tensors>
CtcInputs normalized_inputs(const Tensors& tensors, int64_t blank, std::optional<bool> normalize) {
  CtcInputs inputs = reduce_ctc_inputs(tensors.logits, tensors.input_lengths, blank);
  inputs.normalization = !normalize.has_value() ? Normalization::kChecked
                         : *normalize           ? Normalization::kSoftmax
                                                : Normalization::kNone;
  return inputs;
}

template <class AnyProblem>
struct CtcOperator : OperatorDefaults<AnyProblem> {
  static bool is_empty(const CtcInputs& problem) { return problem.batch == 0; }
};

bool must_be_feasible(const CtcLossProblem& problem) { return std::isnan(problem.infeasible_loss); }

// Unlike a plan, which goes by the layouts, it reads the labels before it chooses a kernel.
template <class Tensors, class Options, class Run>
void run_with_labels(const Backend& backend, const Tensors& tensors, const Options& options, Run run) {
  using Op = Operator<Tensors>;
  const auto arguments = Op::arguments(tensors);
  check_layouts(Op::kCheck, arguments, backend.device());
  Op::check(tensors, options);
  check_memory(Op::kCheck, arguments, backend);
  auto problem = Op::reduce(tensors, options);
  problem.targets.max_labels = Op::check_values(Op::kCheck, problem, backend.device());
  if (Op::is_empty(problem)) return trace(Op::kCheck, arguments, kEmptyKernelName);
  const auto kernel = backend.select(problem);
  trace(Op::kCheck, arguments, kernel.name);
  run(Op::kCheck, arguments, kernel, problem);
}

}  // namespace

template <>
struct Operator<CtcLossTensors> : CtcOperator<CtcLossProblem> {
  static constexpr Checker kCheck{"ctc_loss"};

  static auto arguments(const CtcLossTensors& tensors) {
    return arguments_of(tensors, Argument{"loss", Argument::kOutput, tensors.loss},
                        Argument{"grad", Argument::kOutput, tensors.grad});
  }

  static void check(const CtcLossTensors& tensors, const CtcLossOptions& options) {
    const Layout& logits = tensors.logits;
    check_ctc_inputs(kCheck, logits, tensors.input_lengths, options.blank);
    check_ctc_labels(kCheck, tensors.labels, logits.size(1), options.max_labels);
    check_real_per_item(kCheck, "loss", tensors.loss, logits);
    check_like(kCheck, "grad", tensors.grad, logits, "as logits");
  }

  static Problem reduce(const CtcLossTensors& tensors, const CtcLossOptions& options) {
    using Limits = std::numeric_limits<float>;
    CtcTargets targets = reduce_ctc_labels(tensors.labels, tensors.logits.size(0), options.max_labels);
    targets.collapse_repeated = options.collapse_repeated;
    targets.merge_repeated = options.merge_repeated;
    const float impossible = options.infeasible == CtcInfeasible::kZero ? 0 : Limits::infinity();
    return {normalized_inputs(tensors, options.blank, options.normalize),
            targets,
            options.infeasible == CtcInfeasible::kError ? Limits::quiet_NaN() : impossible,
            impossible,
            per_item(tensors.loss),
            tensors.grad ? frames_view(*tensors.grad) : FramesView{}};
  }

  static int64_t check_values(const Checker& check, const Problem& problem, Device /*device*/) {
    return check_label_values(check, problem, problem.targets, must_be_feasible(problem));
  }
};

template <>
struct Operator<CtcAlignTensors> : CtcOperator<CtcAlignProblem> {
  static constexpr Checker kCheck{"ctc_align"};

  static auto arguments(const CtcAlignTensors& tensors) {
    return arguments_of(tensors, Argument{"path", Argument::kOutput, tensors.path},
                        Argument{"score", Argument::kOutput, tensors.score},
                        Argument{"frame_scores", Argument::kOutput, tensors.frame_scores});
  }

  static void check(const CtcAlignTensors& tensors, const CtcAlignOptions& options) {
    check_ctc_inputs(kCheck, tensors.logits, tensors.input_lengths, options.blank);
    check_ctc_labels(kCheck, tensors.labels, tensors.logits.size(1), options.max_labels);
    check_classes(kCheck, "path", tensors.path, tensors.logits);
    check_real_per_item(kCheck, "score", tensors.score, tensors.logits);
    if (!tensors.frame_scores) return;
    check_dtype(kCheck, "frame_scores", *tensors.frame_scores, tensors.score.dtype, "as score");
    check_shape(kCheck, "frame_scores", *tensors.frame_scores, tensors.path.shape, "as path");
  }

  static Problem reduce(const CtcAlignTensors& tensors, const CtcAlignOptions& options) {
    return {normalized_inputs(tensors, options.blank, options.normalize),
            reduce_ctc_labels(tensors.labels, tensors.logits.size(0), options.max_labels),
            per_frame<int32_t>(tensors.path), per_item(tensors.score),
            tensors.frame_scores ? per_frame(*tensors.frame_scores) : PerFrame<>{}};
  }

  static int64_t check_values(const Checker& check, const Problem& problem, Device /*device*/) {
    return check_label_values(check, problem, problem.targets, /*must_be_feasible=*/false);
  }
};

template <>
struct Operator<CtcDecodeTensors> : CtcOperator<CtcDecodeProblem> {
  static constexpr Checker kCheck{"ctc_greedy_decode"};

  static auto arguments(const CtcDecodeTensors& tensors) {
    return std::to_array<Argument>({{"logits", Argument::kInput, tensors.logits},
                                    {"input_lengths", Argument::kSmallInput, tensors.input_lengths},
                                    {"labels", Argument::kOutput, tensors.labels},
                                    {"lengths", Argument::kOutput, tensors.lengths}});
  }

  static void check(const CtcDecodeTensors& tensors, const CtcDecodeOptions& options) {
    check_ctc_inputs(kCheck, tensors.logits, tensors.input_lengths, options.blank);
    check_classes(kCheck, "labels", tensors.labels, tensors.logits);
    check_dtype(kCheck, "lengths", tensors.lengths, DType::kI32, "as labels");
    check_shape(kCheck, "lengths", tensors.lengths, {tensors.logits.size(1)}, "one per item of logits");
  }

  static Problem reduce(const CtcDecodeTensors& tensors, const CtcDecodeOptions& options) {
    return {reduce_ctc_inputs(tensors.logits, tensors.input_lengths, options.blank), options.merge_repeated,
            per_frame<int32_t>(tensors.labels), per_item<int32_t>(tensors.lengths)};
  }

  static void check_values(const Checker& check, const Problem& problem, Device /*device*/) {
    check_input_lengths(check, problem);
  }
};

template class SEQKERN_API Plan<CtcLossTensors, CtcLossOptions>;
template class SEQKERN_API Plan<CtcAlignTensors, CtcAlignOptions>;
template class SEQKERN_API Plan<CtcDecodeTensors, CtcDecodeOptions>;

void ctc_loss(const Context& context, const CtcLossTensors& tensors, const CtcLossOptions& options,
              const WorkspaceSource& source) {
  const Backend& backend = context.backend();
  const auto run = [&](const Checker& check, Arguments arguments, const Kernel<CtcLossProblem>& kernel,
                       CtcLossProblem problem) {
    // What the host could not check, the kernel reports at the end of the workspace.
    const bool reports = must_be_feasible(problem) && !is_on_host(problem, problem.targets);
    std::vector<FrameCounts> counts(reports ? problem.batch : 0);
    const size_t counts_bytes = counts.size() * sizeof(FrameCounts);
    const size_t counts_offset = round_up(kernel.workspace_size, kWorkspaceAlignment);
    const CallWorkspace memory(check, arguments, backend, counts_offset + counts_bytes, source);
    if (reports) problem.counts = reinterpret_cast<FrameCounts*>(memory.data() + counts_offset);
    kernel.run(backend, problem, memory.data());
    if (!reports || !backend.read(counts.data(), problem.counts, counts_bytes)) return;
    for (int64_t item = 0; item < problem.batch; ++item) check_feasible(check, item, counts[item]);
  };
  run_with_labels(backend, tensors, options, run);
}

void ctc_align(const Context& context, const CtcAlignTensors& tensors, const CtcAlignOptions& options,
               const WorkspaceSource& source) {
  const Backend& backend = context.backend();
  const auto run = [&](const Checker& check, Arguments arguments, const Kernel<CtcAlignProblem>& kernel,
                       const CtcAlignProblem& problem) {
    const CallWorkspace memory(check, arguments, backend, kernel.workspace_size, source);
    kernel.run(backend, problem, memory.data());
  };
  run_with_labels(backend, tensors, options, run);
}

void ctc_greedy_decode(const Context& context, const CtcDecodeTensors& tensors,
                       const CtcDecodeOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
