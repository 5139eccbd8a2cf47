#include "cuda/attention/hopper/bias_table.h"

#include "cuda/attention/scores.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::hopper {
namespace {

constexpr int kThreads = 128;
constexpr int kStretch = BiasTable::kStretch;
constexpr int kMargin = BiasTable::kMargin;

int64_t pairs_of_head(const AttentionInputs& inputs) {
  return round_up(inputs.distance_bias.columns() + 2 * kMargin, kStretch);
}

int64_t head_count(const AttentionInputs& inputs) {
  return inputs.distance_bias.table.head_stride != 0 ? inputs.q_heads : 1;
}

int64_t pair_count(const AttentionInputs& inputs) { return pairs_of_head(inputs) * head_count(inputs); }

// A warp takes a stretch.
__global__ void __launch_bounds__(kThreads)
    bias_table_kernel(DistanceBias bias, BiasTable table, int of_head, int count) {
  ptx::follow_previous_kernel();
  const int first = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize * kStretch;
  if (first >= count) return;
  const int lane = threadIdx.x % kWarpSize;
  const auto at = [&](int step) {
    const int64_t column = clamped(first % of_head - kMargin + step, 0, 2 * bias.reach);
    return load(bias.table, bias.table.offset(0, first / of_head, 0, column));
  };
#pragma unroll
  for (int step = 0; step < kStretch; step += kWarpSize) {
    table.pairs[first + step + lane] = {at(step + lane), at(step + lane + 1)};
    if (table.gradients) table.gradients[first + step + lane] = 0;
  }

  constexpr int kBegin = -BiasTable::kMostQueries;
  constexpr int kEnd = kStretch + BiasTable::kMostKeys;
  const float2 ends{at(kBegin), at(kEnd)};
  const BiasTable::Line line{at(0), (ends.y - ends.x) / (kEnd - kBegin)};
  const float rounding = 0x1p-23F * fmaxf(fabsf(ends.x), fabsf(ends.y));
  bool fits = fabsf(line.slope) < 0x1p32F;  // The forward divides it by the scale.
#pragma unroll
  for (int step = kBegin; step < kEnd; step += kWarpSize) {
    const float own = at(step + lane);
    const float error = fabsf(fmaf(line.slope, step + lane, line.start) - own) + rounding;
    fits &= error - 0x1p-21F * (fabsf(own) + 32) <= 0;
  }
  fits = __all_sync(kAllLanes, fits);
  if (lane == 0) table.lines[first / kStretch] = {line.start, fits ? line.slope : NAN};
}

// A block takes some columns of a head. The first and the last column also get their margins.
__global__ void __launch_bounds__(kThreads)
    bias_gradient_kernel(const __grid_constant__ AttentionBackwardProblem problem, BiasTable table,
                         unsigned head_blocks) {
  const int head = blockIdx.x / head_blocks;
  const int column = blockIdx.x % head_blocks * kThreads + threadIdx.x;
  const int last = 2 * table.reach;
  const float* sums = table.gradients + head * table.head_stride + kMargin;
  float sum = column <= last ? sums[column] : 0;
  const auto add_margin = [&](int own_column, int first) {
    if (column / kWarpSize != own_column / kWarpSize) return;
    float margin = 0;
#pragma unroll
    for (int step = 0; step < kMargin; step += kWarpSize) margin += sums[first + step + column % kWarpSize];
    margin = sum_over_lanes(margin, kWarpSize);
    if (column == own_column) sum += margin;
  };
  add_margin(0, -kMargin);
  add_margin(last, last + 1);
  const HeadsView& gradient = problem.ddistance_bias;
  if (column <= last) store(gradient, gradient.offset(0, head, 0, column), sum * validity(problem));
}

}  // namespace

bool BiasTable::can_hold(const AttentionInputs& inputs) { return pair_count(inputs) < 1 << 29; }

BiasTable BiasTable::take(WorkspaceCarver& carver, const AttentionInputs& inputs, bool has_gradients) {
  if (!inputs.distance_bias) return {};
  const int64_t count = pair_count(inputs);
  return {carver.take<Pair>(count), carver.take<Line>(count / kStretch),
          has_gradients ? carver.take<float>(count) : nullptr,
          static_cast<int>(head_count(inputs) > 1 ? pairs_of_head(inputs) : 0),
          static_cast<int>(inputs.distance_bias.reach)};
}

void BiasTable::write(const Queue& queue, const AttentionInputs& inputs) const {
  if (!inputs.distance_bias) return;
  launch_following(queue, bias_table_kernel,
                   {ceil_div(pair_count(inputs) / kStretch, kThreads / kWarpSize), kThreads},
                   inputs.distance_bias, *this, pairs_of_head(inputs), pair_count(inputs));
}

void BiasTable::finish_gradient(const Queue& queue, const AttentionBackwardProblem& problem) const {
  const int64_t head_blocks = ceil_div(problem.distance_bias.columns(), kThreads);
  launch(queue, bias_gradient_kernel, {head_count(problem) * head_blocks, kThreads}, problem, *this,
         head_blocks);
}

}  // namespace seqkern::cuda::hopper
