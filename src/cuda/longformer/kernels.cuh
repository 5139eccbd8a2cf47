#pragma once

#include "cuda/attention/mma/backward_loops.cuh"
#include "cuda/attention/mma/forward_loop.cuh"
#include "cuda/longformer/walk.cuh"

namespace seqkern::cuda::longformer {

template <class Shape, class Parameters>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    longformer_kernel(const __grid_constant__ Parameters parameters, const __grid_constant__ TokenPass pass) {
  const mma::Job job(parameters.blocks);
  const int first_channel = job.first_channel<Shape>();
  const int rows = pass.row_count(job.item);
  const int splits = pass.gathers_rows ? split_count(job.tiles, rows, Shape::kRows) : 1;
  for (int tile = job.tile / splits; tile * Shape::kRows < rows; tile += job.tiles) {
    const TokenWalk<Shape> walk(parameters.problem, pass, job, tile, splits);
    if constexpr (Shape::kPass == mma::Pass::kQueryGradient || Shape::kPass == mma::Pass::kDecodeGradient) {
      mma::differentiate_queries<Shape>(parameters, walk, first_channel);
    } else if constexpr (Shape::kPass == mma::Pass::kKeyGradient) {
      mma::differentiate_keys<Shape>(parameters, walk, first_channel);
    } else {
      mma::attend<Shape>(parameters, walk, first_channel);
    }
    __syncthreads();
  }
}

template <mma::Pass kPass, mma::Format kFormat, class Parameters>
void launch_pass(const Queue& queue, const mma::Variant& variant, const Parameters& parameters,
                 const TokenPass& pass) {
  mma::with_shape<kPass, kFormat, kMostChannels>(variant.channels, [&]<class Shape>(Shape) {
    mma::launch_variant(queue, longformer_kernel<Shape, Parameters>, variant, parameters, pass);
  });
}

template <mma::Format kFormat>
void launch_forward(const Queue& queue, const mma::Variant& variant, const mma::ForwardParameters& parameters,
                    const TokenPass& pass) {
  if constexpr (kFormat != mma::Format::kPlain) {
    if (variant.pass == mma::Pass::kDecode)
      return launch_pass<mma::Pass::kDecode, kFormat>(queue, variant, parameters, pass);
  }
  launch_pass<mma::Pass::kForward, kFormat>(queue, variant, parameters, pass);
}

template <mma::Format kFormat>
void launch_backward(const Queue& queue, const mma::Variant& variant,
                     const mma::BackwardParameters& parameters, const TokenPass& pass) {
  if constexpr (kFormat != mma::Format::kPlain) {
    if (variant.pass == mma::Pass::kDecodeGradient)
      return launch_pass<mma::Pass::kDecodeGradient, kFormat>(queue, variant, parameters, pass);
  }
  if (variant.pass == mma::Pass::kQueryGradient) {
    launch_pass<mma::Pass::kQueryGradient, kFormat>(queue, variant, parameters, pass);
  } else {
    launch_pass<mma::Pass::kKeyGradient, kFormat>(queue, variant, parameters, pass);
  }
}

}  // namespace seqkern::cuda::longformer
