#include "cuda/lanes.cuh"
#include "cuda/matmul/families.h"
#include "cuda/matmul/product.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 256;

struct Parts : PartsWork {
  const void* sums;
  void* totals;
  MatmulLoops loops;
  Results out;
};

template <class Sum, class Total>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const __grid_constant__ Parts parts) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int lanes = parts.lanes;
  const int count = parts.parts;
  const int lane = thread % lanes;
  int64_t index = thread / lanes;
  const bool exists = index < parts.results;
  const Sum* sums = static_cast<const Sum*>(parts.sums) + index;
  Total sum = 0;
#pragma unroll 8
  for (int part = exists ? lane : count; part < count; part += lanes) {
    sum += sums[part * parts.results];
  }
  sum = sum_over_lanes(sum, lanes);
  if (!exists || lane != 0) return;
  auto* totals = static_cast<Total*>(parts.totals);
  if (!parts.is_first) sum += totals[index];
  if (!parts.is_last) {
    totals[index] = sum;
    return;
  }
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
  const Results partial_sums{workspace, sum_type_of(problem), 1, nullptr};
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

void add_parts(const Queue& queue, const MatmulPartsProblem& problem, const MatmulLoops& loops) {
  const Parts parts{
      {loops, problem, kWarpSize}, problem.sums, problem.totals, loops, results_of(problem.product)};
  launch(
      queue,
      problem.sum_dtype == DType::kF32 ? add_parts_kernel<float, double> : add_parts_kernel<int32_t, int64_t>,
      {ceil_div(parts.results * parts.lanes, kThreads), kThreads}, parts);
}

void add_parts(const Queue& queue, const MatmulProblem& problem, const MatmulLoops& loops,
               const DepthSplit& split, const std::byte* workspace) {
  if (split.parts > 1) add_parts(queue, split.addition(problem, workspace), loops);
}

}  // namespace seqkern::cuda::matmul
