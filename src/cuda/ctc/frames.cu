// The one pass over all logits: each frame's log-sum-exp, and its gradient.
#include "cuda/ctc/logit_types.cuh"
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"
#include "cuda/exponential.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kInFlight = 4;

// Each warp holds a stretch of a dense row, at constant offsets.
template <bool kDense>
constexpr int kHeld = gpu::held_logits(kDense);

// The sum of exp(logit - maximum), with its terms of exactly 1 counted apart. Added to those, the small terms
// of a confident frame would be rounded away, and they are all of its cost.
struct SoftmaxSum {
  float maximum;
  float ones = 0;
  float rest = 0;

  __device__ float term(float logit) const { return fast_exp2((logit - maximum) * kLog2e); }

  __device__ float add(float logit) {
    const float value = term(logit);
    if (logit == maximum) ones += value;
    if (logit != maximum) rest += value;
    return value;
  }

  // The whole team's sum, less 1.
  __device__ float excess(const Team& team) const {
    const float2 sums = team.reduce(float2{ones, rest}, {}, [](float2 a, float2 b) {
      return float2{a.x + b.x, a.y + b.y};
    });
    return (sums.x - 1) + sums.y;
  }
};

// For a frame whose log-sum-exp is maximum + log_sum.
__device__ float cost_of(float reference, float maximum, float log_sum, Normalization normalization) {
  if (normalization == Normalization::kSoftmax) return (maximum - reference) + log_sum;
  const bool is_off =
      normalization == Normalization::kChecked && fabsf(maximum + log_sum) > kCtcLogSumTolerance;
  return is_off || isnan(log_sum) ? NAN : -reference;
}

// A team to a frame of an item. Each member keeps some logits in registers, and reads any others three times.
// Without a gradient only ItemArrays is used. An alignment, which has no slots, gets its references here.
template <class T, bool kDense>
__global__ void __launch_bounds__(Team::kLargest)
    frames_kernel(const __grid_constant__ CtcInputs inputs,
                  const __grid_constant__ gpu::LossWorkspace workspace, FramesView grad, int team_size) {
  __builtin_assume(!kDense || team_size >= kWarpSize);
  const Team team(team_size);
  const FrameOfItem at(team.row, inputs.batch);
  const gpu::CtcItem item = workspace.items[at.item];
  const bool is_own = at.frame < item.frames;
  const int classes = is_own ? static_cast<int>(inputs.classes) : 0;
  const T* logits = static_cast<const T*>(inputs.logits.data) + inputs.logits.offset(at.frame, at.item);
  const int64_t logit_stride = kDense ? 1 : inputs.logits.class_stride;
  const auto logit = [&](int64_t index) { return static_cast<float>(logits[index * logit_stride]); };
  const int lane = team.member & (kWarpSize - 1);
  const int first_held = kDense ? (team.member - lane) * kHeld<kDense> + lane : team.member;
  const int held_step = kDense ? kWarpSize : team.size;
  const int first_unheld = team.member + kHeld<kDense> * team.size;

  // All that does not depend on the logits is asked for now, so that its latency passes with theirs.
  const int64_t cell = at.item * inputs.frames + at.frame;
  const bool has_slots = workspace.slot.slots > 0;
  float reference = is_own && has_slots ? workspace.references[cell] : 0;
  const int32_t* occupancies = workspace.occupancies + workspace.row(at.item, at.frame);
  constexpr int kSectorSlots = 32 / sizeof(int32_t);
  if (is_own && grad && team.member * kSectorSlots < item.slots) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(occupancies + team.member * kSectorSlots));
  }

  float held[kHeld<kDense>];
  float maximum = -INFINITY;
#pragma unroll
  for (int place = 0; place < kHeld<kDense>; ++place) {
    const int step = place * held_step;
    held[place] = step < classes - first_held ? logit(int64_t{first_held} + step) : -INFINITY;
  }
  for (const float value : held) maximum = fmaxf(maximum, value);
#pragma unroll 4
  for (int index = first_unheld; index < classes; index += team.size) maximum = fmaxf(maximum, logit(index));

  maximum = team.maximum(maximum);
  const bool has_softmax = inputs.normalization != Normalization::kNone;
  SoftmaxSum sum{has_softmax || maximum > -INFINITY ? maximum : 0};
  for (float& value : held) value = sum.add(value);
#pragma unroll 4
  for (int index = first_unheld; index < classes; index += team.size) sum.add(logit(index));
  const float excess = sum.excess(team);
  if (is_own && team.member == 0) {
    if (!has_slots) workspace.references[cell] = reference = sum.maximum;
    workspace.costs[cell] = cost_of(reference, sum.maximum, log1pf(excess), inputs.normalization);
  }
  if (!grad) return;

  T* gradients = static_cast<T*>(grad.data) + grad.offset(at.frame, at.item);
  const int64_t grad_stride = kDense ? 1 : grad.class_stride;
  const auto store = [&](int64_t index, float value) {
    gradients[index * grad_stride] = static_cast<T>(value);
  };
  const float normaliser = has_softmax ? 1 / (1 + excess) : 0;
  const auto softmax = [&](int index) { return sum.term(logit(index)) * normaliser; };
  if (is_own) {
#pragma unroll
    for (int place = 0; place < kHeld<kDense>; ++place) {
      const int step = place * held_step;
      if (step < classes - first_held) store(int64_t{first_held} + step, held[place] * normaliser);
    }
#pragma unroll 4
    for (int index = first_unheld; index < classes; index += team.size) store(index, softmax(index));
  } else if (at.frame < inputs.frames) {
    const float filler = item.status == gpu::ItemStatus::kInvalid ? NAN : 0;
    for (int index = team.member; index < inputs.classes; index += team.size) store(index, filler);
  }

  // The few classes with an occupancy are written again, while their lines are still in the cache.
  team.sync();
  if (!is_own) return;
  const int32_t* slot_classes = workspace.slot.classes + at.item * workspace.slot.slots;
  for (int first = team.member; first < item.slots; first += kInFlight * team.size) {
    int indices[kInFlight];
    float values[kInFlight];
#pragma unroll
    for (int place = 0; place < kInFlight; ++place) {
      const int slot = min(first + place * team.size, item.slots - 1);
      const int occupancy = occupancies[slot];
      const int index = slot_classes[slot];
      indices[place] = (occupancy > 0) & (slot == first + place * team.size) ? index : -1;
      values[place] = occupancy * (-1.0F / (1 << workspace.kOccupancyBits));
    }
#pragma unroll
    for (int place = 0; place < kInFlight; ++place) values[place] += softmax(max(indices[place], 0));
#pragma unroll
    for (int place = 0; place < kInFlight; ++place) {
      if (indices[place] >= 0) store(indices[place], values[place]);
    }
  }
}

template <bool kDense>
void launch_holding(const Queue& queue, const CtcInputs& inputs, const gpu::LossWorkspace& workspace,
                    const FramesView& grad) {
  const int team_size =
      Team::size_for(greater(inputs.classes, kDense ? kWarpSize * kHeld<kDense> : 0), kHeld<kDense>);
  const auto kernel = for_logit_type(inputs, []<class T>(T) { return frames_kernel<T, kDense>; });
  launch(queue, kernel, Team::grid(inputs.frames * inputs.batch, team_size), inputs, workspace, grad,
         team_size);
}

void launch_frames(const Queue& queue, const CtcInputs& inputs, const gpu::LossWorkspace& workspace,
                   const FramesView& grad) {
  (gpu::has_dense_rows(inputs, grad) ? launch_holding<true> : launch_holding<false>)(queue, inputs, workspace,
                                                                                     grad);
}

}  // namespace

void normalise_frames(const Queue& queue, const CtcLossProblem& problem,
                      const gpu::LossWorkspace& workspace) {
  launch_frames(queue, problem, workspace, problem.grad);
}

void normalise_frames(const Queue& queue, const CtcAlignProblem& problem,
                      const gpu::AlignWorkspace& workspace) {
  gpu::LossWorkspace costs_only{};
  static_cast<gpu::ItemArrays&>(costs_only) = workspace;
  launch_frames(queue, problem, costs_only, {});
}

}  // namespace seqkern::cuda
