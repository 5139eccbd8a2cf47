#include "cuda/attention/mma/forward.cuh"
#include "cuda/attention/mma/operands.h"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {

void launch_decode(const Queue& queue, const Variant& variant, const ForwardParameters& parameters) {
  const Grid grid{parameters.blocks.count(), variant.threads(), variant.shared_memory()};
  with_format(variant.format, [&]<Format kFormat>(std::integral_constant<Format, kFormat>) {
    if constexpr (kFormat != Format::kPlain) {
      with_shape<Pass::kDecode, kFormat, kMostTileChannels>(variant.channels, [&]<class Shape>(Shape) {
        const AttentionProblem& problem = parameters.problem;
        auto kernel = problem.store.is_paged() ? forward_kernel<Shape, true, true> : forward_kernel<Shape>;
        if constexpr (kFormat != Format::kF32) {
          if (Lean<Shape>::serves(problem) && !problem.store.is_paged()) kernel = forward_kernel<Lean<Shape>>;
        }
        launch_following(queue, kernel, grid, parameters);
      });
    }
  });
}

}  // namespace seqkern::cuda::mma
