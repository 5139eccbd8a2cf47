#pragma once

#include "cuda/softmax/dropout.cuh"
#include "cuda/softmax/totals.cuh"

namespace seqkern::cuda::softmax {

template <class F>
__global__ void __launch_bounds__(kMaxThreads, F::kLeastBlocks)
    backward(const __grid_constant__ SoftmaxBackwardProblem problem, const __grid_constant__ Plan plan) {
  using Real = typename F::Real;
  if (problem.is_left_to_twin()) return;
  announce_start(plan);
  const Share<F> share(problem, plan);
  const Staged<F> y(share, plan.source, problem.source, problem.source_type, &SoftmaxOffsets::source);
  const Staged<F> dy(share, plan.gradient, problem.gradient, problem.gradient_type,
                     &SoftmaxOffsets::gradient);
  const Output<F> output(problem, share);
  const auto factors = factors_of<Real>(problem, plan, false);

  Totals<F, false> totals(plan, share, 0);
  if (plan.phase == Phase::kFinish) totals.fetch();
  wait_for_staging();
  if (factors.drops) {
    const Dropper<F> dropper(problem.dropout, share, true);
    const Steps packed{0, dropper.is_packed() ? share.steps : 0};
    packed.for_each<1>([&](int step) { dy.replace(step, dropper.drop_packed(step, dy[step])); });
    share.for_each_but(packed,
                       [&](int step) { dy.replace(step, F::select(dropper.kept(step), dy[step], 0)); });
  }

  if (plan.phase != Phase::kFinish) {
    share.for_each_live([&](int step, unsigned live) {
      const auto weights = problem.log ? F::filled(1) : y[step];
      const auto values = dy[step];
      for (int i = 0; i < F::kWidth; ++i) {
        if (live >> i & 1) totals.of_row[i % F::kRows].sum += values[i] * weights[i];
      }
    });
    totals.merge();
    if (plan.phase == Phase::kSummarise) return;
  }

  const Real gain = factors.logit * factors.before_post_ops;
  const auto gradient = [&](int step) {
    const auto sum_of = [&](int i) { return totals.of_row[i % F::kRows].sum; };
    return gradient_of(y[step], dy[step], sum_of, gain, problem.log);
  };
  const Steps quick = share.whole_steps(output.is_packed());
  quick.for_each([&](int step) { output.store_whole(step, gradient(step)); });
  if constexpr (F::kAcross) return;
  share.for_each_but(quick, [&](int step) { output.store(step, share.live(step), gradient(step)); });
}

template <class Real>
__global__ void merge_backward_parts(const __grid_constant__ SoftmaxCommon problem,
                                     const __grid_constant__ Plan plan) {
  if (problem.is_left_to_twin()) return;
  merge_parts<Real, false>(plan, 0);
}

}  // namespace seqkern::cuda::softmax
