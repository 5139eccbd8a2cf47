#include "cuda/lanes.cuh"
#include "cuda/matmul/families.h"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 256;

struct Parts : PartsWork {
  const void* sums;
  MatmulLoops loops;
  Results out;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const __grid_constant__ Parts parts) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int lanes = parts.lanes;
  const int count = parts.parts;
  const int lane = thread % lanes;
  int64_t index = thread / lanes;
  const bool exists = index < parts.results;
  const Sum* sums = static_cast<const Sum*>(parts.sums) + index;
  Sum sum = 0;
#pragma unroll 8
  for (int part = exists ? lane : count; part < count; part += lanes) {
    sum += sums[part * parts.results];
  }
  sum = sum_over_lanes(sum, lanes);
  if (!exists || lane != 0) return;
  const MatmulLoops& loops = parts.loops;
  LoopOffsets at = offsets_in(loops, loops.columns, take_place(index, parts.columns));
  at = at + offsets_in(loops, loops.rows, take_place(index, parts.rows));
  store_sum(parts.out, at + offsets_in(loops, loops.batches, index), sum);
}

Results results_of(const MatmulProblem& problem) {
  return {problem.out, problem.out_dtype, static_cast<float>(problem.scale),
          scales_terms(problem) ? nullptr : static_cast<const float*>(problem.scales.data)};
}

}  // namespace

Product make_product(const MatmulProblem& problem, const MatmulLoops& loops, const DepthSplit& split,
                     std::byte* workspace) {
  const bool is_split = split.parts > 1;
  const Results partial_sums{workspace, is_floating(problem.x_dtype) ? DType::kF32 : DType::kI32, 1, nullptr};
  return {.x = problem.x,
          .y = problem.y,
          .x_dtype = problem.x_dtype,
          .y_dtype = problem.y_dtype,
          .term_scales = scales_terms(problem) ? static_cast<const float*>(problem.scales.data) : nullptr,
          .out = is_split ? partial_sums : results_of(problem),
          .loops = is_split ? loops.with_dense_out() : loops,
          .steps_per_part = split.steps_per_part,
          .part_stride = loops.results()};
}

void add_parts(const Queue& queue, const MatmulProblem& problem, const MatmulLoops& loops,
               const DepthSplit& split, const std::byte* workspace) {
  if (split.parts == 1) return;
  const Parts parts{{loops, split, kWarpSize}, workspace, loops, results_of(problem)};
  launch(queue, is_floating(problem.x_dtype) ? add_parts_kernel<float> : add_parts_kernel<int32_t>,
         {ceil_div(parts.results * parts.lanes, kThreads), kThreads}, parts);
}

}  // namespace seqkern::cuda::matmul
