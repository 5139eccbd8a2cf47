#include "opencl/attention/select.h"

#include <vector>

#include "opencl/attention/engine.h"

namespace seqkern::opencl {
namespace {

using attention::Engine;
using attention::Quantity;
using attention::Sweep;

std::vector<Sweep> sweeps_of(const AttentionProblem& problem) {
  return {{.inputs = &problem,
           .quantity = Quantity::kOut,
           .result = problem.out,
           .lse = problem.lse,
           .remainder = problem.out_remainder}};
}

std::vector<Sweep> sweeps_of(const AttentionBackwardProblem& problem) {
  std::vector<Sweep> sweeps{
      {.inputs = &problem, .quantity = Quantity::kTerms, .result = {}, .dout = problem.dout}};
  const auto add = [&](Quantity quantity, const HeadsView& gradient) {
    if (gradient)
      sweeps.push_back({.inputs = &problem, .quantity = quantity, .result = gradient, .dout = problem.dout});
  };
  add(Quantity::kDq, problem.dq);
  add(Quantity::kDk, problem.dk);
  add(Quantity::kDv, problem.dv);
  return sweeps;
}

template <class Problem>
Kernel<Problem> sweeping_kernel(const Problem& problem, const DeviceInfo& device) {
  WorkspaceCarver sizer;
  const std::vector<Sweep> planned = sweeps_of(problem);
  const Engine layout(device, problem, attention::as_backward(problem), planned, sizer);
  return {"opencl_tiles", sizer.size(),
          [](const Backend& backend, const Problem& given, std::byte* workspace) {
            const Queue& queue = queue_of(backend);
            WorkspaceCarver carver(workspace);
            Engine(queue.device(), given, attention::as_backward(given), sweeps_of(given), carver).run(queue);
          }};
}

}  // namespace

Kernel<AttentionProblem> select_kernel(const AttentionProblem& problem, const DeviceInfo& device) {
  attention::check_supported("attention", problem);
  return sweeping_kernel(problem, device);
}

Kernel<AttentionBackwardProblem> select_kernel(const AttentionBackwardProblem& problem,
                                               const DeviceInfo& device) {
  attention::check_supported("attention_backward", problem);
  return sweeping_kernel(problem, device);
}

}  // namespace seqkern::opencl
