#include "cuda/longformer/early_rows.h"
#include "cuda/longformer/kernels.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda::longformer {
namespace {

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    early_kernel(const __grid_constant__ mma::ForwardParameters parameters,
                 const __grid_constant__ TokenPass pass) {
  run_pass<Shape>(parameters, pass);
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
}

}  // namespace

void launch_early_forward(const Queue& queue, const mma::Variant& variant,
                          const mma::ForwardParameters& parameters, const TokenPass& pass) {
  const auto launch_shape = [&]<class Shape>(Shape) {
    const Grid grid{.blocks = parameters.work.blocks(),
                    .threads = variant.threads(),
                    .shared_memory = variant.shared_memory(),
                    .early = true};
    launch(queue, early_kernel<Shape>, grid, parameters, pass);
  };
  if (variant.format == mma::Format::kF16) {
    mma::with_shape<mma::Pass::kDecode, mma::Format::kF16, kMostChannels>(variant.channels, launch_shape);
  } else {
    mma::with_shape<mma::Pass::kDecode, mma::Format::kBF16, kMostChannels>(variant.channels, launch_shape);
  }
}

}  // namespace seqkern::cuda::longformer
