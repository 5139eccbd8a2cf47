#include "cuda/ctc/select.h"

#include "cuda/ctc/stages.h"
#include "cuda/parcels.h"
#include "gpu/ctc/planning.h"

namespace seqkern::cuda {
namespace {

void run_stages(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace) {
  read_labels(queue, problem, workspace);
  gather_emissions(queue, problem, workspace);
  sweep(queue, problem, workspace);
  if (problem.grad) find_occupancies(queue, problem, workspace);
  normalise_frames(queue, problem, workspace);
  finish_items(queue, problem, workspace);
}

void run_stages(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace) {
  read_labels(queue, problem, workspace);
  normalise_frames(queue, problem, workspace);
  find_paths(queue, problem, workspace);
  finish_items(queue, problem, workspace);
}

void run_stages(const Queue& queue, const CtcDecodeProblem& problem, int32_t* best) {
  decode_greedily(queue, problem, best);
}

template <class Problem>
void launch_ctc(const Queue& queue, const Problem& problem, std::byte* workspace) {
  Problem on_device = problem;
  WorkspaceCarver carver(workspace);
  const gpu::HostTables tables(on_device, carver);
  send_values(queue, tables.destination(), tables.count(), [&](int64_t index) { return tables[index]; });
  run_stages(queue, on_device, gpu::take_arrays(carver, problem, kAlignGroups));
}

template <class Problem>
Kernel<Problem> offer_ctc(const Problem& problem) {
  return offer<Problem, launch_ctc<Problem>>(gpu::kNames<Problem>.kernel,
                                             gpu::checked_workspace_size("cuda", problem, kAlignGroups));
}

}  // namespace

Kernel<CtcLossProblem> select_kernel(const CtcLossProblem& problem) { return offer_ctc(problem); }

Kernel<CtcAlignProblem> select_kernel(const CtcAlignProblem& problem) { return offer_ctc(problem); }

Kernel<CtcDecodeProblem> select_kernel(const CtcDecodeProblem& problem) { return offer_ctc(problem); }

}  // namespace seqkern::cuda
