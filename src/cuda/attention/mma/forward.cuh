// Attention's forward kernels.
#pragma once

#include "cuda/attention/mma/forward_loop.cuh"
#include "cuda/attention/mma/walks.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::mma {

template <class Shape, bool kMayBeExact = true>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    forward_kernel(const __grid_constant__ ForwardParameters parameters) {
  if constexpr (Shape::kPass == Pass::kDecode) ptx::follow_previous_kernel();
  const Job job(parameters.work);
  KeyWalk<Shape> walk(parameters.problem, parameters.work, job);
  walk.split(job.split, parameters.splits.count);
  attend<Shape, kMayBeExact>(parameters, walk, job.first_channel<Shape>());
}

template <Format kFormat>
void launch_forward(const Queue& queue, const Variant& variant, const ForwardParameters& parameters) {
  with_shape<Pass::kForward, kFormat>(variant.channels, [&]<class Shape>(Shape) {
    constexpr bool kIsAlwaysExact = sizeof(typename Shape::T) == 4;
    const auto kernel =
        parameters.problem.wants_exact_out() ? forward_kernel<Shape> : forward_kernel<Shape, kIsAlwaysExact>;
    launch_variant(queue, kernel, variant, parameters);
  });
}

}  // namespace seqkern::cuda::mma
