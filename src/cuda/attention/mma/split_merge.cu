#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {
namespace {

constexpr int kThreads = 128;

// The blocks of a tile's splits and slices share out its rows.
__global__ void __launch_bounds__(kThreads)
    split_merge_kernel(const __grid_constant__ ForwardParameters parameters,
                       const __grid_constant__ MergedViews views, int tile_rows, Divisor pieces) {
  const auto& [problem, score_rule, blocks, splits, pages] = parameters;
  const Job job(blocks);  // The kernel before this one has waited for the list.
  const Span sequence = job.exists() ? blocks.schedule.sequence(job.item, problem) : Span{};
  const auto queries = GroupedQueries::of(job, sequence, blocks.group, tile_rows);
  const uint32_t first_slot = queries.first_slot(job, sequence, problem);
  const int lanes = MergedRow::lanes_for(job.splits);
  const int parts = job.splits * blocks.slices.value();
  ptx::follow_previous_kernel();
  if (job.splits == 1) return;
  for (int first = (job.split * blocks.slices.value() + job.slice) * kThreads;
       first < queries.count * pieces.value() * lanes; first += parts * kThreads) {
    const int piece = (first + threadIdx.x) >> (__ffs(lanes) - 1);
    const int row = piece / pieces;
    const MergedRow merged(splits, first_slot + row * job.splits, row < queries.count ? job.splits : 0,
                           piece % pieces * MergedRow::kChannels, lanes, score_rule);
    merged.write(views, queries.origin, queries.head(row), queries.query(row), problem.value_dim);
  }
}

}  // namespace

void SplitPlan::launch_merge(const Queue& queue) const {
  ForwardParameters parameters = parameters_;
  const AttentionProblem& problem = parameters.problem;
  const int count = parameters.splits.count;
  const int pieces = parameters.splits.width / MergedRow::kChannels;
  const int64_t rows = lesser(problem.group_size() * typical_queries(problem), tile_rows_);
  parameters.blocks.slices = Divisor(ceil_div(rows * pieces * MergedRow::lanes_for(count), count * kThreads));
  launch_following(queue, split_merge_kernel, {parameters.blocks.count(), kThreads}, parameters,
                   MergedViews::of(problem), tile_rows_, Divisor(pieces));
}

}  // namespace seqkern::cuda::mma
