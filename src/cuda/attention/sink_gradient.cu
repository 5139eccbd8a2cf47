#include "cuda/attention/sink_gradient.h"

#include "cuda/attention/span.h"
#include "cuda/element.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;

// A block takes a head.
__global__ void __launch_bounds__(kThreads)
    sink_gradient_kernel(const __grid_constant__ AttentionBackwardProblem problem) {
  __shared__ double of_warps[kWarpSize];
  const auto queries = static_cast<uint32_t>(problem.q_len);
  const uint32_t item_step = kThreads / queries;
  const uint32_t query_step = kThreads % queries;
  uint32_t item = threadIdx.x / queries;
  uint32_t query = threadIdx.x % queries;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < problem.total_queries(); row += kThreads) {
    sum += problem.sink_gradients[row_index(problem, item, blockIdx.x, query)];
    query += query_step;
    item += item_step + (query >= queries);
    query -= query >= queries ? queries : 0;
  }
  of_warps[threadIdx.x / kWarpSize] = sum_over_lanes(sum, kWarpSize);
  __syncthreads();
  sum = sum_over_lanes(of_warps[threadIdx.x % kWarpSize], kWarpSize);
  if (threadIdx.x == 0)
    store(problem.dsinks, problem.dsinks.offset(0, blockIdx.x, 0), static_cast<float>(sum));
}

}  // namespace

void sum_sink_gradients(const Queue& queue, const AttentionBackwardProblem& problem) {
  launch(queue, sink_gradient_kernel, {problem.q_heads, kThreads}, problem);
}

}  // namespace seqkern::cuda
