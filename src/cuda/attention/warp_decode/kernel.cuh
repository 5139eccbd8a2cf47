#pragma once

#include "cuda/attention/mma/few_sequences.cuh"
#include "cuda/attention/mma/online_softmax.cuh"
#include "cuda/attention/warp_decode/modifiers.cuh"
#include "cuda/attention/warp_decode/products.cuh"
#include "cuda/attention/warp_decode/team.cuh"

namespace seqkern::cuda::warp_decode {

struct Arguments {
  mma::ForwardParameters parameters;
  mma::MergedViews views;
  mma::FewSequences few;
  TeamSize team;
};

// After it come the warps' streams, which their slots overlay in the end, and then the slots of the blocks.
template <class Shape>
struct Storage {
  QueryTile<Shape> queries;
  ptx::Inbox inbox;
};

// Where it costs no spills, they leave room for a block of the merge to wait beside them.
template <class Shape, bool kBiased>
inline constexpr int kRegisters = (kBiased && Shape::kHasBytes) ? 224 : 192;

template <class Shape, bool kBiased>
__global__ void __maxnreg__((kRegisters<Shape, kBiased>))
    decode_kernel(const __grid_constant__ Arguments arguments) {
  using Scores = typename Shape::Scores;
  extern __shared__ __align__(16) std::byte decode_memory[];
  auto* shared = reinterpret_cast<Storage<Shape>*>(decode_memory);
  auto* streams = reinterpret_cast<typename Stream<Shape>::Storage*>(shared + 1);
  static_assert(kRows * Team<Shape>::kSlotBytes <= sizeof *streams);
  QueryTile<Shape>& queries = shared->queries;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const auto& [problem, score_rule, blocks, splits, pages] = arguments.parameters;
  // The lengths and the first entries of the table then come from memory side by side.
  const auto prefetch_table = [&](const Work& work) {
    const PageTable& table = arguments.parameters.pages;
    const int split = work.split + min(lane_index(), kStages) * work.splits;
    const int key = (split * arguments.team.warps + warp) * Shape::kKeys;
    if (table.entries && arguments.few.tiles == 0 && !arguments.parameters.blocks.schedule.is_listed() &&
        key < arguments.parameters.problem.k_len)
      table.prefetch(work.item, key);
  };
  const auto [job, sequence] = find_own_split(blocks, arguments.few, problem, prefetch_table);
  if (!job.exists()) return;
  const Team<Shape> team(arguments.team, shared->inbox, streams, streams + arguments.team.warps);
  const auto rows = mma::GroupedQueries::of(job, sequence, blocks.group, kRows);
  const int turn = job.split * arguments.team.warps + warp;
  const int turns = job.splits * arguments.team.warps;
  Walk<Shape::kKeys> walk(arguments.parameters, sequence, sequence.pattern().keys_of_any(rows.queries()),
                          turn, turns);
  queries.fetch(problem, rows);

  Stream<Shape> stream(streams[warp], problem, job.head);
  Step steps[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    steps[stage] = walk.take();
    walk.advance();
    stream.fetch(stage, kKeys, steps[stage]);
    stream.fetch(stage, kValues, steps[stage]);
  }
  Modifiers<Shape, kBiased> modifiers(arguments.parameters, sequence, rows);
  modifiers.load(steps[0].first);
  ptx::wait_for_copies<2 * kStages>();
  queries.publish(problem.dtype);

  // A tile is fetched again as soon as its product has read it.
  typename Shape::Result result;
  mma::OnlineSoftmax<typename Shape::T, Scores> softmax(score_rule);
  Products<Shape> products;
  static_assert(kStages == 2);
  for (int stage = 0; steps[0].exists; stage ^= 1) {
    const Step step = steps[0];
    steps[0] = steps[1];
    stream.await_oldest();
    Scores scores;
    products.multiply(queries, stream, stage, scores);
    steps[1] = walk.take();
    stream.fetch(stage, kKeys, steps[1]);
    const uint32_t spoiled = modifiers.apply(scores, step.first, step.present);
    modifiers.load(steps[0].first);
    walk.advance();
    softmax.admit(scores, products.rescaled(result));
    softmax.weigh(scores);
    stream.await_oldest();
    const auto weights = products.add_weighted(stream, stage, spoiled, scores, result);
    stream.fetch(stage, kValues, steps[1]);
    if constexpr (!Shape::kHasBytes) softmax.count_rounded(weights);
  }

  // The loads of a single tile meet every page that its sequence needs, unless a mask spares them some.
  const bool meets_all_pages = !pages.entries || (job.tiles == 1 && !problem.mask);
  const bool has_pages = meets_all_pages ? !walk.has_missed() : pages.has_pages_of(sequence, turn, turns);
  const float valid = sequence.valid && has_pages ? 1 : NAN;
  __syncthreads();  // No warp needs its tiles any more.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = softmax.sum(row) * valid;
    // Weights that were rounded with their values' scales in them have no sum to speak of.
    const float rounded_sum = Shape::kHasBytes ? sum : softmax.rounded_sum(row) * valid;
    if (warp_row(row) >= rows.count) continue;
    products.store(result, row, team.sums(warp_row(row)));
    if (lane_index() % Scores::kLanesPerRow == 0)
      team.totals(warp_row(row)) = {softmax.reference(row), sum, rounded_sum};
  }
  team.finish(arguments.parameters, arguments.views, job, sequence, rows);
}

}  // namespace seqkern::cuda::warp_decode
