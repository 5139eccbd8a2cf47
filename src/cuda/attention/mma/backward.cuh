// Attention's backward kernels.
#pragma once

#include "cuda/attention/mma/backward_loops.cuh"
#include "cuda/attention/mma/bias_gradient.cuh"
#include "cuda/attention/mma/mask_gradient.cuh"
#include "cuda/attention/mma/walks.cuh"

namespace seqkern::cuda::mma {

__device__ __forceinline__ bool is_called_off(const BackwardParameters& parameters) {
  return parameters.condition && (*parameters.condition & kHasCoarseRows) == 0;
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    query_gradient_kernel(const __grid_constant__ BackwardParameters parameters) {
  const Job job(parameters.blocks);
  if (is_called_off(parameters) || !job.exists()) return;
  differentiate_queries<Shape>(parameters, KeyWalk<Shape>::of(parameters.problem, parameters.blocks, job),
                               job.first_channel<Shape>());
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    key_gradient_kernel(const __grid_constant__ BackwardParameters parameters) {
  const Job job(parameters.blocks);
  if (is_called_off(parameters) || !job.exists()) return;
  differentiate_keys<Shape>(parameters, QueryWalk<Shape>(parameters.problem, parameters.blocks, job),
                            job.first_channel<Shape>());
}

// For the two passes.
template <Pass kPass, Format kFormat, class Visit>
void with_gradient_shape(int channels, Visit visit) {
  if constexpr (kFormat < Format::kF32) {
    if (channels == kWholeChannels) return visit(Shape<kPass, kFormat, kWholeChannels>{});
  }
  with_shape<kPass, kFormat>(channels, visit);
}

template <Format kFormat>
void launch_backward(const Queue& queue, const Variant& variant, const BackwardParameters& parameters) {
  if (variant.pass == Pass::kQueryGradient) {
    with_gradient_shape<Pass::kQueryGradient, kFormat>(variant.channels, [&]<class Shape>(Shape) {
      launch_variant(queue, query_gradient_kernel<Shape>, variant, parameters);
    });
  } else if (variant.pass == Pass::kKeyGradient) {
    with_gradient_shape<Pass::kKeyGradient, kFormat>(variant.channels, [&]<class Shape>(Shape) {
      launch_variant(queue, key_gradient_kernel<Shape>, variant, parameters);
    });
  } else if (variant.pass == Pass::kAllGradients) {
    if constexpr (kFormat < Format::kF32) {
      with_shape<Pass::kAllGradients, kFormat, 128>(variant.channels, [&]<class Shape>(Shape) {
        launch_variant(queue,
                       Lean<Shape>::serves(parameters.problem) ? key_gradient_kernel<Lean<Shape>>
                                                               : key_gradient_kernel<Shape>,
                       variant, parameters);
      });
    }
  } else if (variant.pass == Pass::kBiasGradient) {
    with_shape<Pass::kBiasGradient, kFormat>(variant.channels, [&]<class Shape>(Shape) {
      if constexpr (Shape::kChunked || Shape::kChannels < kMostTileChannels)
        launch_variant(queue, bias_gradient_kernel<Shape>, variant, parameters);
    });
  } else {
    using MaskShape = Shape<Pass::kMaskGradient, kFormat, kChunkChannels>;
    launch_variant(queue, mask_gradient_kernel<MaskShape>, variant, parameters);
  }
}

}  // namespace seqkern::cuda::mma
