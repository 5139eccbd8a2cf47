// Each item's loss or score. Only here is it known whether any of its frames was NaN, and whether it was out
// of range. The exact recursion runs here too, so that other items do not pay for a launch.
#include <numbers>

#include "cuda/ctc/scaled.cuh"
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"
#include "cuda/element.cuh"

namespace seqkern::cuda {
namespace {

using gpu::ItemStatus;

constexpr int kThreads = 256;
// The exact recursion would otherwise take the registers of the other blocks.
constexpr int kLeastBlocks = 4;

// The item of a block.
template <class Problem, class Workspace>
struct OwnItem {
  const Problem& problem;
  const Workspace& workspace;
  Team team{kThreads};
  gpu::CtcItem item = workspace.items[team.row];

  __device__ bool takes_softmax() const { return problem.normalization == Normalization::kSoftmax; }
  __device__ float reference(int64_t frame) const {
    return workspace.references[team.row * problem.frames + frame];
  }
  __device__ float cost(int64_t frame) const { return workspace.costs[team.row * problem.frames + frame]; }

  __device__ float logit(int64_t frame, int64_t index) const {
    const ConstFramesView& logits = problem.logits;
    return load_element(logits.data, logits.dtype,
                        logits.offset(frame, team.row) + index * logits.class_stride);
  }

  template <class Term>
  __device__ double sum_over_frames(Term term) const {
    double sum = 0;
#pragma unroll 4
    for (int frame = team.member; frame < item.frames; frame += kThreads) sum += term(frame);
    return team.sum(sum);
  }

  __device__ void store(const PerItem<>& results, float value) const {
    if (team.member == 0) static_cast<float*>(results.data)[team.row * results.stride] = value;
  }

  __device__ auto exact() const {
    auto* memory = reinterpret_cast<ExactPair<float>*>(workspace.checkpoints);
    const ExactItem<float> whole{problem.logits,
                                 team.row,
                                 item.frames,
                                 item.labels,
                                 workspace.labels + team.row * (workspace.pairs - 1),
                                 static_cast<int32_t>(problem.blank),
                                 problem.targets.merge_repeated,
                                 memory + team.row * exact_rows(problem.frames) * workspace.pairs};
    return ExactLattice(whole, team);
  }
};

using LossItem = OwnItem<CtcLossProblem, gpu::LossWorkspace>;
using AlignItem = OwnItem<CtcAlignProblem, gpu::AlignWorkspace>;

// Writes the gradient of the classes in slots again. All of the occupancy is still with the blank.
__device__ void subtract_exact_occupancies(const LossItem& own) {
  constexpr int kWhole = 1 << gpu::LossWorkspace::kOccupancyBits;
  const Team& team = own.team;
  const gpu::LossWorkspace& workspace = own.workspace;
  const int32_t* slot_of = workspace.slot.of_label + team.row * (workspace.pairs - 1);
  own.exact().find_occupancies([&](int64_t frame, const PairOccupancy* pairs) {
    int32_t* occupancies = workspace.occupancies + workspace.row(team.row, frame);
    for (int pair = team.member; pair < own.item.labels; pair += kThreads) {
      const int share = __double2int_rn(pairs[pair].label * kWhole);
      if (share == 0) continue;
      atomicAdd(occupancies + slot_of[pair], share);
      atomicSub(occupancies, share);
    }
  });

  const FramesView& grad = own.problem.grad;
  for (int64_t cell = team.member; cell < int64_t{own.item.frames} * own.item.slots; cell += kThreads) {
    const int64_t frame = cell / own.item.slots;
    const int64_t slot = cell % own.item.slots;
    const int index = workspace.slot.classes[team.row * workspace.slot.slots + slot];
    const float score = (own.logit(frame, index) - own.reference(frame)) - own.cost(frame);
    const float softmax = own.problem.normalization == Normalization::kNone ? 0 : expf(score);
    const auto occupancy = static_cast<float>(workspace.occupancies[workspace.row(team.row, frame) + slot]);
    store_element(grad.data, grad.dtype, grad.offset(frame, team.row) + index * grad.class_stride,
                  softmax - occupancy / kWhole);
  }
}

__device__ __noinline__ float exact_loss(const CtcLossProblem& problem, const gpu::LossWorkspace& workspace,
                                         double cost) {
  const LossItem own{problem, workspace};
  const double log_total =
      own.exact().sum_paths([&](int64_t frame) { return own.takes_softmax() ? own.reference(frame) : 0; });
  const auto loss = static_cast<float>((own.takes_softmax() ? cost : 0) - log_total);
  if (problem.grad && loss < INFINITY) subtract_exact_occupancies(own);
  return loss;
}

// A block to an item.
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    loss_kernel(const __grid_constant__ CtcLossProblem problem,
                const __grid_constant__ gpu::LossWorkspace workspace) {
  const LossItem own{problem, workspace};
  const Team& team = own.team;
  if (own.item.status != ItemStatus::kFeasible) {
    own.store(problem.loss, own.item.status == ItemStatus::kInvalid ? NAN : problem.infeasible_loss);
    return;
  }
  const Scaled total = workspace.totals[team.row];
  const double cost = own.sum_over_frames([&](int frame) { return own.cost(frame); });
  auto loss = static_cast<float>(cost - total.exponent * std::numbers::ln2 - logf(total.mantissa));
  if (is_zero(total) && !isnan(cost)) loss = exact_loss(problem, workspace, cost);
  if (loss < INFINITY) {
    own.store(problem.loss, own.takes_softmax() ? fmaxf(loss, 0) : loss);
    return;
  }

  own.store(problem.loss, isnan(cost) ? NAN : problem.impossible_loss);
  const float filler = isnan(cost) ? NAN : 0;
  const FramesView& grad = problem.grad;
  for (int frame = team.member / kWarpSize; grad && frame < own.item.frames; frame += kThreads / kWarpSize) {
    for (int index = team.member % kWarpSize; index < problem.classes; index += kWarpSize) {
      store_element(grad.data, grad.dtype, grad.offset(frame, team.row) + index * grad.class_stride, filler);
    }
  }
}

__device__ __noinline__ bool find_exact_path(const CtcAlignProblem& problem,
                                             const gpu::AlignWorkspace& workspace) {
  const AlignItem own{problem, workspace};
  return own.exact().find_best_path([&](int64_t frame, int32_t of_class) {
    if (own.team.member == 0) problem.path.at(own.team.row, frame) = of_class;
  });
}

// A block to an item.
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    score_kernel(const __grid_constant__ CtcAlignProblem problem,
                 const __grid_constant__ gpu::AlignWorkspace workspace) {
  const AlignItem own{problem, workspace};
  const Team& team = own.team;
  const auto logit_on_path = [&](int frame) {
    const int of_class = problem.path.at(team.row, frame);
    return of_class < 0 ? -INFINITY : own.logit(frame, of_class);
  };
  // NaN for an undefined item.
  const double depth = own.sum_over_frames(
      [&](int frame) { return isnan(own.cost(frame)) ? NAN : own.reference(frame) - logit_on_path(frame); });
  const bool has_path = own.item.status == ItemStatus::kFeasible && !isnan(depth) &&
                        (depth <= kDeepestPath || find_exact_path(problem, workspace));

  const auto keep = [&](int frame, float share) {
    if (problem.frame_scores.data) problem.frame_scores.at<float>(team.row, frame) = share;
    return share;
  };
  if (has_path) {
    const double score = own.sum_over_frames([&](int frame) {
      const float logit = logit_on_path(frame);
      return keep(frame, own.takes_softmax() ? (logit - own.reference(frame)) - own.cost(frame) : logit);
    });
    own.store(problem.score, static_cast<float>(score));
  }
  const float without_path = own.item.status == ItemStatus::kInvalid || isnan(depth) ? NAN : -INFINITY;
  if (!has_path) own.store(problem.score, without_path);
  for (int frame = (has_path ? own.item.frames : 0) + team.member; frame < problem.frames;
       frame += kThreads) {
    problem.path.at(team.row, frame) = -1;
    keep(frame, has_path ? 0 : without_path);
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
