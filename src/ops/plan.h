// The life cycle that all operators share: check, reduce to a problem, choose a kernel, run.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "core/checker.h"
#include "ops/arguments.h"
#include "seqkern/plan.h"

namespace seqkern {

// An operator specialises this for its struct of tensors. It derives from OperatorDefaults, and adds:
//
//   kCheck                    a Checker with its name
//   arguments(tensors)        an array of Argument
//   check(tensors, options)   checks shapes, types and options, and reads no data
//   reduce(tensors, options)  makes the Problem
//   is_empty(problem)         whether there is nothing for a kernel to do
template <class Tensors>
struct Operator;

template <class AnyProblem>
struct OperatorDefaults {
  using Problem = AnyProblem;

  // Checks the data that is on the host.
  static void check_values(const Checker& /*check*/, const Problem& /*problem*/, Device /*device*/) {}

  // Writes the outputs of an empty problem, where those have elements.
  static void fill_empty(const Backend& /*backend*/, const auto& /*tensors*/) {}

  // Whether the kernel leaves some outputs alone, which are then those of an empty problem.
  static bool is_partly_empty(const Problem& /*problem*/) { return false; }

  static Kernel<Problem> select(const Backend& backend, const Problem& problem) {
    return backend.select(problem);
  }

  static void launch(const Checker& check, Arguments arguments, const Backend& backend,
                     const Kernel<Problem>& kernel, const Problem& problem, std::byte* workspace) {
    trace(check, arguments, kernel.name);
    kernel.run(backend, problem, workspace);
  }
};

template <class Tensors>
using KernelOf = Kernel<typename Operator<Tensors>::Problem>;

inline constexpr const char* kEmptyKernelName = "empty";

template <class Tensors, class Options>
KernelOf<Tensors> choose_kernel(const Backend& backend, const Tensors& tensors, const Options& options) {
  using Op = Operator<Tensors>;
  check_layouts(Op::kCheck, Op::arguments(tensors), backend.device());
  Op::check(tensors, options);
  const auto problem = Op::reduce(tensors, options);
  return Op::is_empty(problem) ? KernelOf<Tensors>{kEmptyKernelName, 0, {}} : Op::select(backend, problem);
}

template <class Tensors, class Options>
void run_kernel(const Backend& backend, const KernelOf<Tensors>& kernel, const Tensors& tensors,
                Arguments arguments, const Options& options, void* workspace) {
  using Op = Operator<Tensors>;
  check_memory(Op::kCheck, arguments, backend);
  const auto problem = Op::reduce(tensors, options);
  Op::check_values(Op::kCheck, problem, backend.device());
  if (Op::is_empty(problem)) {
    trace(Op::kCheck, arguments, kEmptyKernelName);
    Op::fill_empty(backend, tensors);
  } else {
    if (Op::is_partly_empty(problem)) Op::fill_empty(backend, tensors);
    Op::launch(Op::kCheck, arguments, backend, kernel, problem, static_cast<std::byte*>(workspace));
  }
}

// The one-call form.
template <class Tensors, class Options>
void run_once(const Backend& backend, const Tensors& tensors, const Options& options) {
  using Op = Operator<Tensors>;
  const auto kernel = choose_kernel(backend, tensors, options);
  const auto arguments = Op::arguments(tensors);
  const CallWorkspace workspace(Op::kCheck, arguments, backend, kernel.workspace_size);
  run_kernel(backend, kernel, tensors, arguments, options, workspace.data());
}

template <class Tensors, class Options>
struct Plan<Tensors, Options>::State {
  Context context;
  Tensors layouts;
  Options options;
  KernelOf<Tensors> kernel;
};

template <class Tensors, class Options>
Plan<Tensors, Options>::Plan(const Context& context, const Tensors& layouts, const Options& options)
    : state_(std::make_shared<State>(
          State{context, layouts, options, choose_kernel(context.backend(), layouts, options)})) {}

template <class Tensors, class Options>
size_t Plan<Tensors, Options>::workspace_size() const {
  return state_->kernel.workspace_size;
}

template <class Tensors, class Options>
size_t Plan<Tensors, Options>::workspace_alignment() const {
  return kWorkspaceAlignment;
}

template <class Tensors, class Options>
std::string_view Plan<Tensors, Options>::kernel_name() const {
  return state_->kernel.name;
}

template <class Tensors, class Options>
void Plan<Tensors, Options>::run(const Tensors& tensors, Workspace workspace) const {
  using Op = Operator<Tensors>;
  const Backend& backend = state_->context.backend();
  const auto arguments = Op::arguments(tensors);
  check_as_planned(Op::kCheck, arguments, Op::arguments(state_->layouts), backend.kernel_alignment());
  check_workspace(Op::kCheck, arguments, workspace, workspace_size(), backend);
  run_kernel(backend, state_->kernel, tensors, arguments, state_->options, workspace.data);
}

}  // namespace seqkern
