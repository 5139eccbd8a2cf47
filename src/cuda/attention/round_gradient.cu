#include "cuda/attention/round_gradient.h"

#include "cuda/attention/round_strip.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = kRoundedRows / GradientSums::kStripRows * kWarpSize;

template <class T, bool kByRegister>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const __grid_constant__ AttentionInputs inputs, bool has_queries,
                 const __grid_constant__ Schedule schedule, const GradientSums sums,
                 const HeadsView gradient) {
  ptx::follow_previous_kernel();
  // Backwards, since the last sums are the ones still in L2.
  const Work work = schedule.work(gridDim.x - 1 - blockIdx.x);
  if (!work.exists()) return;
  const Span sequence = schedule.sequence(work.item, inputs);
  const int origin = has_queries ? sequence.q_origin : sequence.k_origin;
  const int row = work.tile * kRoundedRows + threadIdx.x / kWarpSize * GradientSums::kStripRows;
  round_strip<T, kByRegister>(
      sums, sums.strip_of(sequence.index, origin, work.head, row),
      has_queries ? static_cast<float>(inputs.scale) * validity(inputs, sequence.valid) : 1, gradient, origin,
      work.head, InOrder{row, has_queries ? sequence.q_len : sequence.k_len});
}

}  // namespace

Schedule rounding_schedule(Scheduler& scheduler, const AttentionInputs& inputs, Side side) {
  return scheduler.add({.side = side,
                        .tile_rows = kRoundedRows,
                        .heads = side == Side::kKeys ? inputs.kv_heads : inputs.q_heads,
                        .has_shared_keys_once = side == Side::kKeys});
}

void round_gradient(const Queue& queue, const AttentionInputs& inputs, Side side, const Schedule& schedule,
                    const GradientSums& sums, const HeadsView& gradient) {
  const auto kernel_for = [&]<class T>(T) {
    return sums.by_register ? round_kernel<T, true> : round_kernel<T, false>;
  };
  launch_following(queue, gradient.dtype == DType::kF16 ? kernel_for(Float16{}) : kernel_for(BFloat16{}),
                   {schedule.tickets(), kThreads}, inputs, side == Side::kQueries, schedule, sums, gradient);
}

}  // namespace seqkern::cuda
