#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/mma/split_plan.h"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {
namespace {

constexpr int kThreads = 128;

// A tile has a work for each split if it is listed, and else for each lane that a piece of a row takes. Their
// slices share out its rows, of which `pieces` are taken at a time. The length of the code shows in decoding.
template <bool kHasFewSequences>
__global__ void __launch_bounds__(kThreads)
    split_merge_kernel(const __grid_constant__ ForwardParameters parameters,
                       const __grid_constant__ MergedViews views, FewSequences few, int tile_rows,
                       Divisor pieces) {
  const auto& [problem, score_rule, blocks, splits, pages] = parameters;
  const bool is_listed = !kHasFewSequences && blocks.schedule.is_listed();
  OwnJob own{Job(blocks), {}};  // The kernel before this one has waited for the list and the lengths.
  Job& job = own.job;
  if constexpr (kHasFewSequences) {
    own = find_own(job, blocks, few, problem,
                   [](int count) { return count > 1 ? MergedRow::lanes_for(count) : 0; });
  } else if (!is_listed) {
    job.splits = splits.count;
    own.sequence.index = own.sequence.q_origin = job.item;
    own.sequence.q_len = static_cast<int>(problem.q_len);
  } else if (job.exists()) {
    own.sequence = blocks.schedule.sequence(job.item, problem);
  }
  const auto queries = GroupedQueries::of(job, own.sequence, blocks.group, tile_rows);
  const uint32_t first_slot = queries.first_slot(job, own.sequence, problem);
  const int lanes = MergedRow::lanes_for(job.splits);
  const int parts = (is_listed ? job.splits : lanes) * blocks.slices.value();
  const auto piece_at = [&](int first) {
    return static_cast<int>(first + threadIdx.x) >> (__ffs(lanes) - 1);
  };
  const auto sink_at = [&](int first) {
    return job.splits > 1
               ? sink_of(parameters.problem, own.sequence.index, queries.head(piece_at(first) / pieces))
               : -INFINITY;
  };
  const int begin = (job.split * blocks.slices.value() + job.slice) * kThreads;
  const float first_sink = sink_at(begin);  // Its load hides behind the wait.
  // Blocks with nothing to merge make room for others. One must wait, so that this kernel ends last.
  if (job.splits == 1 && blockIdx.x > 0) return;
  ptx::let_next_kernel_start();
  ptx::await_previous_kernel();
  if (job.splits == 1) return;
  for (int first = begin; first < queries.count * pieces.value() * lanes; first += parts * kThreads) {
    const int piece = piece_at(first);
    const int row = piece / pieces;
    MergedRow merged(splits, first_slot + row * job.splits, row < queries.count ? job.splits : 0,
                     piece % pieces * MergedRow::kChannels, lanes, score_rule,
                     first == begin ? first_sink : sink_at(first));
    for (int ahead = pieces.value();; ahead += pieces.value()) {
      merged.write(views, queries.origin, queries.head(row), queries.query(row), problem.value_dim);
      if (ahead * MergedRow::kChannels >= splits.width) break;
      merged.move_to((ahead + piece % pieces) * MergedRow::kChannels);
    }
  }
}

}  // namespace

void SplitPlan::launch_merge(const Queue& queue) const {
  ForwardParameters parameters = parameters_;
  const AttentionProblem& problem = parameters.problem;
  Schedule& schedule = parameters.blocks.schedule;
  const int count = parameters.splits.count;
  const int lanes = MergedRow::lanes_for(count);
  // A thread's start costs more than a piece does. So where they would fill the device, each takes several.
  constexpr int kFewestPieces = 16;
  const int64_t most_threads = int64_t{4} * kThreads * queue.device.multiprocessors;
  int row_pieces = parameters.splits.width / MergedRow::kChannels;
  while (row_pieces >= 2 * kFewestPieces &&
         problem.total_queries() * problem.q_heads * row_pieces > most_threads)
    row_pieces = (row_pieces + 1) / 2;
  const int64_t pieces = lesser(problem.group_size() * typical_queries(problem), tile_rows_) * row_pieces;
  int64_t slices = ceil_div(pieces, kThreads);
  if (schedule.is_listed()) {
    slices = ceil_div(pieces * lanes, count * kThreads);
  } else if (few_.tiles > 0) {
    // Rounded up to a power of two, the lanes are at most twice those that the splits fill.
    const int64_t all_splits = schedule.tickets() / problem.kv_heads;
    const int64_t places = problem.batch * few_.tiles + 2 * all_splits / MergedRow::kSplitsPerLane;
    schedule = Schedule::dense(1, problem.kv_heads, places, {problem.kv_heads});
    // Each block finds its work anew, so more than a few waves of them would cost more than they share.
    constexpr int64_t kMostBlocksEach = 16;
    slices = clamped(kMostBlocksEach * queue.device.multiprocessors / schedule.tickets(), 1, slices);
  } else {
    schedule = Schedule::dense(problem.batch, problem.kv_heads, schedule.dense_tiles(), {}, lanes,
                               count * problem.q_len);
  }
  parameters.blocks.slices = Divisor(slices);
  launch_following(queue, few_.tiles > 0 ? split_merge_kernel<true> : split_merge_kernel<false>,
                   {parameters.blocks.count(), kThreads}, parameters, MergedViews::of(problem), few_,
                   tile_rows_, Divisor(row_pieces));
}

}  // namespace seqkern::cuda::mma
