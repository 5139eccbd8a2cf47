// Attention's forward kernels.
#pragma once

#include "cuda/attention/mma/forward_loop.cuh"
#include "cuda/attention/mma/walks.cuh"

namespace seqkern::cuda::mma {

template <class Shape, bool kMayBeExact = true, bool kPaged = false>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    forward_kernel(const __grid_constant__ ForwardParameters parameters) {
  const Job job = Shape::kPass == Pass::kDecode ? Job::following(parameters.blocks) : Job(parameters.blocks);
  if (!job.exists()) return;
  auto walk = KeyWalk<Shape>::of(parameters.problem, parameters.blocks, job);
  walk.split(job);
  if constexpr (kPaged) {
    attend<Shape>(parameters, PagedWalk<Shape>{walk, parameters.pages, job.split},
                  job.first_channel<Shape>());
  } else {
    attend<Shape, kMayBeExact>(parameters, walk, job.first_channel<Shape>());
  }
}

template <Format kFormat>
void launch_forward(const Queue& queue, const Variant& variant, const ForwardParameters& parameters) {
  with_shape<Pass::kForward, kFormat>(variant.channels, [&]<class Shape>(Shape) {
    const AttentionProblem& problem = parameters.problem;
    auto kernel = problem.store.is_paged() ? forward_kernel<Shape, true, true> : forward_kernel<Shape>;
    if constexpr (sizeof(typename Shape::T) == 2) {
      if (Lean<Shape>::serves(problem) && !problem.store.is_paged() && !problem.wants_exact_out())
        kernel = forward_kernel<Lean<Shape>, false>;
    }
    launch_variant(queue, kernel, variant, parameters);
  });
}

}  // namespace seqkern::cuda::mma
