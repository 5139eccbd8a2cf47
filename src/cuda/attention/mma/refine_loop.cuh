// The pass that refines the terms of some rows (backend/attention/query_terms.h), for every family.
#pragma once

#include "cuda/attention/mma/key_sweep.cuh"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/score_gradient.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {

// Out of line, as it computes in f64.
inline __device__ __noinline__ RowTotals<float> with_sink(RowTotals<float> totals, float sink, float unit) {
  return totals.with_sink(sink, unit);
}

template <class Shape, class Walk>
__device__ __forceinline__ void refine_rows(const RefineParameters& parameters, const Walk& walk) {
  using Scores = typename Shape::Scores;
  constexpr int kRows = Scores::kLaneRows;
  const AttentionBackwardProblem& problem = parameters.problem;

  SharedMemory memory;
  KeySweep<Shape, Walk> sweep(memory, problem, walk);
  if constexpr (Walk::kHasModifiers && sizeof(typename Shape::T) == 4) {
    if (problem.channel_scale) sweep.queries.apply_channel_scale(problem.channel_scale);
  }

  const float to_log2 = parameters.score_rule.late * kLog2e;
  float maxima[kRows];
  float sums[kRows] = {};
  float weighted_gradients[kRows] = {};
#pragma unroll
  for (float& maximum : maxima) maximum = -INFINITY;
  sweep.run([&](Scores& scores, Scores& gradients, int key) {
    undo_dropout(gradients, walk, key);
    modify<Shape>(scores, parameters.score_rule, walk, key, [](float, int, int) {});
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float maximum = maxima[row];
#pragma unroll
      for (int column = 0; column < Scores::kLaneColumns; ++column)
        maximum = fmaxf(maximum, scores.at(row, column));
      maximum = maximum_over_lanes(maximum, Scores::kLanesPerRow);
      const auto weight_of = [&](float score) { return fast_exp2((score - row_shift(maximum)) * to_log2); };
      float sum = 0;
      float weighted = 0;
#pragma unroll
      for (int column = 0; column < Scores::kLaneColumns; ++column) {
        const float weight = weight_of(scores.at(row, column));
        sum += weight;
        weighted += weight * gradients.at(row, column);
      }
      const float decay = weight_of(maxima[row]);
      sums[row] = sums[row] * decay + sum;
      weighted_gradients[row] = weighted_gradients[row] * decay + weighted;
      maxima[row] = maximum;
    }
  });
  await_tiles();

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = sum_over_lanes(sums[row], Scores::kLanesPerRow);
    RowTotals<float> totals{maxima[row], log2f(sum),
                            sum_over_lanes(weighted_gradients[row], Scores::kLanesPerRow) / sum};
    const int block_row = Scores::block_row(row);
    if (block_row >= walk.row_count || threadIdx.x % Scores::kLanesPerRow != 0) continue;
    const float sink = walk.sink(block_row);
    if (sink != -INFINITY) totals = with_sink(totals, sink, parameters.score_rule.late);
    const float lse = load(problem.lse, walk.rows(problem.lse, 1).offset(block_row));
    static_cast<Terms*>(problem.refined_terms)[walk.terms_index(block_row)] =
        parameters.refinement.refined(lse, totals, parameters.score_rule.late);
  }
}

// Tiles gives lse_of_rows<Shape>(parameters, job), whose value past the job's rows is -inf or one of theirs,
// and walk<Shape>(parameters, job). Usually no row is to be refined. So there are few blocks, which look at
// all their rows at once, and the next kernel need not wait to start.
template <class Shape, class Tiles>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    refine_kernel(const __grid_constant__ RefineParameters parameters, const __grid_constant__ Tiles tiles,
                  unsigned jobs) {
  ptx::follow_previous_kernel();
  if (parameters.findings && blockIdx.x == 0 && threadIdx.x == 0) *parameters.findings = 0;
  // A few lanes look at a job.
  constexpr int kLanes = 8;
  const auto has_rows = [&](unsigned number) {
    const Job job(parameters.blocks, number);
    if (!job.exists()) return false;
    const auto lse_of = tiles.template lse_of_rows<Shape>(parameters, job);
    bool found = false;
#pragma unroll
    for (int row = 0; row < Shape::kRows; row += kLanes)
      found |= parameters.refinement.refines(lse_of(row + threadIdx.x % kLanes));
    return found;
  };
  bool has_any = false;
  const unsigned stride = Shape::kThreads / kLanes * gridDim.x;
#pragma unroll 1
  for (unsigned number = threadIdx.x / kLanes * gridDim.x + blockIdx.x; number < jobs; number += stride)
    has_any |= has_rows(number);
  if (!__syncthreads_or(has_any)) return;
  for (unsigned number = blockIdx.x; number < jobs; number += gridDim.x) {
    if (__syncthreads_or(has_rows(number)))
      refine_rows<Shape>(parameters, tiles.template walk<Shape>(parameters, Job(parameters.blocks, number)));
  }
}

// `path` is that of the backward which will use the terms: its scores must have the same bits.
template <int kMostChannels, class Tiles>
void launch_refinement(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                       const Schedule& schedule, const Tiles& tiles, int* findings) {
  const Variant variant = variant_of(Pass::kRefinement, path, problem);
  // The forward of 16-bit inputs may have summed their products in another order, or with a scale per channel
  // have kept only 16 bits of the scaled queries.
  const bool may_differ = variant.format == Format::kPlain && problem.dtype != DType::kF32;
  const RefineParameters parameters{problem, score_rule_of(problem), blocks_of(variant, problem, schedule, 1),
                                    Refinement(problem, may_differ ? 0x1p-14F : 0), findings};
  const int64_t jobs = parameters.blocks.count();
  // The next kernel can start only on multiprocessors that have none of these blocks. Where it need not wait
  // for them, and only huge scores would give them work, they leave it most.
  const bool gives_way = findings && !parameters.refinement.refines(0.F) &&
                         (!problem.mask || problem.mask.dtype == DType::kBool);
  const int64_t blocks =
      lesser(jobs, gives_way ? ceil_div(queue.device.multiprocessors, 4)
                             : resident_blocks(variant, queue.device) * queue.device.multiprocessors);
  with_format(variant.format, [&](auto format) {
    with_shape<Pass::kRefinement, decltype(format)::value, kMostChannels>(
        variant.channels, [&]<class Shape>(Shape) {
          launch_following(queue, refine_kernel<Shape, Tiles>,
                           {blocks, variant.threads(), variant.shared_memory()}, parameters, tiles,
                           static_cast<unsigned>(jobs));
        });
  });
}

}  // namespace seqkern::cuda::mma
