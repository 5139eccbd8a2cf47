// Each item's loss or score. Only here is it known whether any of its frames was NaN.
#include <numbers>

#include "cuda/ctc/scaled.cuh"
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"
#include "cuda/element.cuh"

namespace seqkern::cuda {
namespace {

using gpu::ItemStatus;

constexpr int kThreads = 512;

__device__ double total_cost(const Team& team, const float* costs, int frames) {
  double sum = 0;
  for (int frame = team.member; frame < frames; frame += kThreads) sum += costs[frame];
  return team.sum(sum);
}

__device__ void store(const PerItem<>& results, const Team& team, double value) {
  if (team.member == 0)
    static_cast<float*>(results.data)[team.row * results.stride] = static_cast<float>(value);
}

// A block to an item.
__global__ void __launch_bounds__(kThreads)
    loss_kernel(const __grid_constant__ CtcLossProblem problem,
                const __grid_constant__ gpu::LossWorkspace workspace) {
  const Team team(kThreads);
  const gpu::CtcItem item = workspace.items[team.row];
  if (item.status != ItemStatus::kFeasible) {
    store(problem.loss, team, item.status == ItemStatus::kInvalid ? NAN : problem.infeasible_loss);
    return;
  }
  const Scaled total = workspace.totals[team.row];
  const double cost = total_cost(team, workspace.costs + team.row * problem.frames, item.frames);
  const double loss = cost - total.exponent * std::numbers::ln2 - logf(total.mantissa);
  // A mask on all of a frame's slots shows in its cost, and not in the total.
  const bool is_impossible = is_zero(total) || loss > gpu::kGreatestLoss;
  store(problem.loss, team, isnan(cost) ? NAN : is_impossible ? problem.impossible_loss : fmax(loss, 0.0));
  if (!isnan(cost) && is_impossible == is_zero(total)) return;  // Else the gradient assumed otherwise.

  const float filler = isnan(cost) ? NAN : 0;
  const FramesView& grad = problem.grad;
  for (int frame = team.member / kWarpSize; grad && frame < item.frames; frame += kThreads / kWarpSize) {
    for (int index = team.member % kWarpSize; index < problem.classes; index += kWarpSize) {
      store_element(grad.data, grad.dtype, grad.offset(frame, team.row) + index * grad.class_stride, filler);
    }
  }
}

// A block to an item.
__global__ void __launch_bounds__(kThreads)
    score_kernel(const __grid_constant__ CtcAlignProblem problem, gpu::ItemArrays arrays) {
  const Team team(kThreads);
  const gpu::CtcItem item = arrays.items[team.row];
  const bool has_path =
      item.status == ItemStatus::kFeasible && (item.frames == 0 || problem.path.at(team.row, 0) >= 0);
  const double cost = total_cost(team, arrays.costs + team.row * problem.frames, item.frames);
  const bool is_nan = item.status == ItemStatus::kInvalid || isnan(cost);
  store(problem.score, team, is_nan ? NAN : has_path ? 0 - cost : -INFINITY);
  for (int frame = (is_nan ? 0 : item.frames) + team.member; frame < problem.frames; frame += kThreads) {
    problem.path.at(team.row, frame) = -1;
  }
}

}  // namespace

void finish_items(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace) {
  launch(queue, loss_kernel, {problem.batch, kThreads}, problem, workspace);
}

void finish_items(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& workspace) {
  launch(queue, score_kernel, {problem.batch, kThreads}, problem, workspace);
}

}  // namespace seqkern::cuda
