// The three CTC operators.
#include "seqkern/ctc.h"

#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/workspace.h"
#include "ops/ctc_inputs.h"

namespace seqkern {
namespace {

template <class Tensors>
auto arguments_of(const Tensors& tensors, const Argument& first_result, const Argument& second_result) {
  return std::to_array<Argument>({{"logits", Argument::kInput, tensors.logits},
                                  {"labels", Argument::kSmallInput, tensors.labels.values},
                                  {"the labels' indices", Argument::kSmallInput, tensors.labels.indices},
                                  {"input_lengths", Argument::kSmallInput, tensors.input_lengths},
                                  {"label_lengths", Argument::kSmallInput, tensors.labels.lengths},
                                  first_result,
                                  second_result});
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

ClassesView classes_view(const Tensor& tensor) {
  return {static_cast<int32_t*>(with_address(tensor).data), tensor.strides[0], tensor.strides[1]};
}

template <class AnyProblem>
struct CtcOperator {
  using Problem = AnyProblem;

  static bool is_empty(const Problem& problem) { return problem.batch == 0; }
  static void fill_empty(const Backend& /*backend*/, const auto& /*tensors*/) {}
};

bool must_be_feasible(const CtcLossProblem& problem) { return std::isnan(problem.infeasible_loss); }

// The workspace of a one-call form.
class Memory {
 public:
  Memory(const Checker& check, Arguments arguments, const Backend& backend, const WorkspaceSource& source,
         size_t bytes)
      : owner_(source ? nullptr : &backend) {
    if (owner_) {
      data_ = allocate_workspace(check, backend, bytes);
    } else if (bytes > 0) {
      const Workspace given = source(bytes);
      check_workspace(check, arguments, given, bytes, backend);
      data_ = static_cast<std::byte*>(given.data);
    }
  }
  ~Memory() {
    if (owner_ && data_) owner_->release(data_);
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::byte* data() const { return data_; }

 private:
  const Backend* owner_;
  std::byte* data_ = nullptr;
};

// Unlike a plan, which goes by the layouts, it reads the labels before it chooses a kernel.
template <class Tensors, class Options, class Run>
void run_with_labels(const Backend& backend, const Tensors& tensors, const Options& options, Run run) {
  using Op = Operator<Tensors>;
  const auto arguments = Op::arguments(tensors);
  check_layouts(Op::kCheck, arguments, backend.device());
  Op::check(tensors, options);
  check_addresses(Op::kCheck, arguments);
  check_held(Op::kCheck, arguments, backend);
  auto problem = Op::reduce(tensors, options);
  problem.targets.max_labels = Op::check_values(problem, backend.device());
  if (Op::is_empty(problem)) return trace(Op::kCheck, arguments, "empty");
  const auto kernel = backend.select(problem);
  trace(Op::kCheck, arguments, kernel.name);
  run(Op::kCheck, arguments, kernel, problem);
}

}  // namespace

template <>
struct Operator<CtcLossTensors> : CtcOperator<CtcLossProblem> {
  static constexpr Checker kCheck{"ctc_loss"};

  static auto arguments(const CtcLossTensors& tensors) {
    return arguments_of(tensors, {"loss", Argument::kOutput, tensors.loss},
                        {"grad", Argument::kOutput, tensors.grad});
  }

  static void check(const CtcLossTensors& tensors, const CtcLossOptions& options) {
    const Layout& logits = tensors.logits;
    check_ctc_inputs(kCheck, logits, tensors.input_lengths, options.blank);
    check_ctc_labels(kCheck, tensors.labels, logits.size(1), options.max_labels);
    check_real_per_item(kCheck, "loss", tensors.loss, logits);
    if (!tensors.grad) return;
    check_dtype(kCheck, "grad", *tensors.grad, logits.dtype, "as logits");
    check_shape(kCheck, "grad", *tensors.grad, logits.shape, "as logits");
  }

  static Problem reduce(const CtcLossTensors& tensors, const CtcLossOptions& options) {
    using Limits = std::numeric_limits<float>;
    CtcTargets targets = reduce_ctc_labels(tensors.labels, tensors.logits.size(0), options.max_labels);
    targets.collapse_repeated = options.collapse_repeated;
    targets.merge_repeated = options.merge_repeated;
    const float impossible = options.infeasible == CtcInfeasible::kZero ? 0 : Limits::infinity();
    return {reduce_ctc_inputs(tensors.logits, tensors.input_lengths, options.blank),
            targets,
            options.infeasible == CtcInfeasible::kError ? Limits::quiet_NaN() : impossible,
            impossible,
            per_item(tensors.loss),
            tensors.grad ? frames_view(*tensors.grad) : FramesView{}};
  }

  static int64_t check_values(const Problem& problem, Device /*device*/) {
    return check_label_values(kCheck, problem, problem.targets, must_be_feasible(problem));
  }
};

template <>
struct Operator<CtcAlignTensors> : CtcOperator<CtcAlignProblem> {
  static constexpr Checker kCheck{"ctc_align"};

  static auto arguments(const CtcAlignTensors& tensors) {
    return arguments_of(tensors, {"path", Argument::kOutput, tensors.path},
                        {"score", Argument::kOutput, tensors.score});
  }

  static void check(const CtcAlignTensors& tensors, const CtcAlignOptions& options) {
    check_ctc_inputs(kCheck, tensors.logits, tensors.input_lengths, options.blank);
    check_ctc_labels(kCheck, tensors.labels, tensors.logits.size(1), options.max_labels);
    check_classes(kCheck, "path", tensors.path, tensors.logits);
    check_real_per_item(kCheck, "score", tensors.score, tensors.logits);
  }

  static Problem reduce(const CtcAlignTensors& tensors, const CtcAlignOptions& options) {
    return {reduce_ctc_inputs(tensors.logits, tensors.input_lengths, options.blank),
            reduce_ctc_labels(tensors.labels, tensors.logits.size(0), options.max_labels),
            classes_view(tensors.path), per_item(tensors.score)};
  }

  static int64_t check_values(const Problem& problem, Device /*device*/) {
    return check_label_values(kCheck, problem, problem.targets, /*must_be_feasible=*/false);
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
            classes_view(tensors.labels), per_item<int32_t>(tensors.lengths)};
  }

  static void check_values(const Problem& problem, Device /*device*/) {
    check_input_lengths(kCheck, problem);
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
    WorkspaceCarver kernel_part;
    kernel_part.take<std::byte>(static_cast<int64_t>(kernel.workspace_size));
    const Memory memory(check, arguments, backend, source, kernel_part.size() + counts_bytes);
    if (reports) problem.counts = reinterpret_cast<FrameCounts*>(memory.data() + kernel_part.size());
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
    const Memory memory(check, arguments, backend, source, kernel.workspace_size);
    kernel.run(backend, problem, memory.data());
  };
  run_with_labels(backend, tensors, options, run);
}

void ctc_greedy_decode(const Context& context, const CtcDecodeTensors& tensors,
                       const CtcDecodeOptions& options) {
  run_once(context.backend(), tensors, options);
}

}  // namespace seqkern
