// The life cycle that all operators share: check, reduce to a problem, choose a kernel, run.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "core/checker.h"
#include "ops/arguments.h"
#include "seqkern/plan.h"

namespace seqkern {

// An operator specialises this for its struct of tensors, with:
//
//   kCheck                       a Checker with its name
//   Problem                      what back ends receive
//   arguments(tensors)           an array of Argument
//   check(tensors, options)      checks shapes, types and options, and reads no data
//   reduce(tensors, options)     makes the Problem
//   check_values(problem, dev)   checks the data that is on the host
//   is_empty(problem)            whether there is nothing for a kernel to do
//   fill_empty(backend, tensors) writes the outputs in that case
template <class Tensors>
struct Operator;

// A tensor's address for a Problem, in which null means absent. Stands in for that of a tensor without
// memory.
template <class Void>
BasicTensor<Void> with_address(BasicTensor<Void> tensor) {
  alignas(kWorkspaceAlignment) static char placeholder;
  if (!tensor.data) tensor.data = &placeholder;
  return tensor;
}

template <class Tensors, class Options>
class Call {
  using Op = Operator<Tensors>;
  using Problem = typename Op::Problem;

 public:
  static Kernel<Problem> choose_kernel(const Backend& backend, const Tensors& tensors,
                                       const Options& options) {
    check_layouts(Op::kCheck, Op::arguments(tensors), backend.device());
    Op::check(tensors, options);
    const Problem problem = Op::reduce(tensors, options);
    return Op::is_empty(problem) ? Kernel<Problem>{"empty", 0, nullptr} : backend.select(problem);
  }

  static void run(const Backend& backend, const Kernel<Problem>& kernel, const Tensors& tensors,
                  const Options& options, void* workspace) {
    const auto arguments = Op::arguments(tensors);
    check_addresses(Op::kCheck, arguments);
    check_held(Op::kCheck, arguments, backend);
    const Problem problem = Op::reduce(tensors, options);
    Op::check_values(problem, backend.device());
    trace(Op::kCheck, arguments, kernel.name);
    if (kernel.run) {
      kernel.run(backend, problem, static_cast<std::byte*>(workspace));
    } else {
      Op::fill_empty(backend, tensors);
    }
  }
};

// The one-call form.
template <class Tensors, class Options>
void run_once(const Backend& backend, const Tensors& tensors, const Options& options) {
  const auto kernel = Call<Tensors, Options>::choose_kernel(backend, tensors, options);
  const auto release = [&backend](std::byte* memory) { backend.release(memory); };
  const std::unique_ptr<std::byte, decltype(release)> workspace(
      allocate_workspace(Operator<Tensors>::kCheck, backend, kernel.workspace_size), release);
  Call<Tensors, Options>::run(backend, kernel, tensors, options, workspace.get());
}

template <class Tensors, class Options>
struct Plan<Tensors, Options>::State {
  Context context;
  Tensors layouts;
  Options options;
  Kernel<typename Operator<Tensors>::Problem> kernel;
};

template <class Tensors, class Options>
Plan<Tensors, Options>::Plan(const Context& context, const Tensors& layouts, const Options& options)
    : state_(std::make_shared<State>(
          State{context, layouts, options,
                Call<Tensors, Options>::choose_kernel(context.backend(), layouts, options)})) {}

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
  Call<Tensors, Options>::run(backend, state_->kernel, tensors, state_->options, workspace.data);
}

}  // namespace seqkern
