// The backward. One pass for dq and one for dk and dv both recompute the scores. In return every element is
// summed by one thread in a fixed order, so the results are the same on every run. Where that is not asked
// for, the second pass can add to dq with atomics, which saves two products of seven.
#pragma once

#include "cuda/attention/mma/key_sweep.cuh"
#include "cuda/attention/mma/query_sums.cuh"
#include "cuda/attention/mma/score_gradient.cuh"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

// A block keeps a tile of queries and their dout, and streams over keys and values.
template <class Shape, class Walk>
__device__ __forceinline__ void differentiate_queries(const BackwardParameters& parameters, const Walk& walk,
                                                      int first_channel) {
  using Scores = typename Shape::Scores;
  const AttentionBackwardProblem& problem = parameters.problem;

  SharedMemory memory;
  KeySweep<Shape, Walk> sweep(memory, problem, walk);
  const RowTerms<Scores> terms(parameters.terms, walk);

  typename Shape::Result dq;
  sweep.run([&](Scores& scores, Scores& gradients, int key) {
    differentiate<Shape>(scores, gradients, parameters.score_rule, walk, key, terms);
    sweep.keys.add_weighted(as_weights<typename Shape::T>(gradients), first_channel, dq);
  });

  const float factor = static_cast<float>(problem.scale) * walk.validity();
  dq.for_each([&](float& value, int, int) { value *= factor; });
  if (Walk::kHasModifiers && problem.channel_scale) {
#pragma unroll
    for (int column = 0; column < dq.kLaneColumns; ++column) {
      const int channel = first_channel + dq.block_column(column);
      const float scale = channel < problem.head_dim ? real_at(problem.channel_scale, channel) : 0;
#pragma unroll
      for (int row = 0; row < dq.kLaneRows; ++row) dq.at(row, column) *= scale;
    }
  }
  store_result(dq, walk, parameters.splits.values, parameters.splits.width, sweep.queries,
               walk.q_rows(problem.dq), first_channel);
}

// Fetches a tile of dout, with each query's terms in the margin of its row.
template <class Shape, class Tile, class Walk>
__device__ __forceinline__ void fetch_douts(Tile& tile, const BackwardParameters& parameters,
                                            const Walk& walk, Step step) {
  const auto rows = walk.columns(parameters.problem.dout, step, parameters.problem.value_dim);
  const int row = threadIdx.x;
  if (row < Shape::kColumns) {
    const Terms* from = parameters.terms + walk.terms_index(Step{step.head, step.query + row});
    ptx::copy_async<sizeof(Terms)>(tile.margin(row), from, row < rows.count);
  }
  tile.fetch(rows);
}

// A block keeps a tile of keys and values, and streams over the queries of every head and item that use them.
// Its scores are transposed, which makes them the left operand of both gradients.
template <class Shape, class Walk>
__device__ __forceinline__ void differentiate_keys(const BackwardParameters& parameters, Walk walk,
                                                   int first_channel) {
  using T = typename Shape::T;
  using Scores = typename Shape::Scores;
  const AttentionBackwardProblem& problem = parameters.problem;

  SharedMemory memory;
  SharedTile<Shape, Shape::kRows, decltype(walk.rows(problem.k, 0))> keys(memory);
  decltype(keys) values(memory);
  SharedTile<Shape, Shape::kColumns, decltype(walk.q_columns({}))> queries(memory);
  decltype(queries) douts(memory);
  // Only the pass for all gradients has room for the rest, with which it loads a whole step ahead.
  constexpr bool kAll = Shape::kPass == Pass::kAllGradients;
  decltype(queries) next_queries(memory);
  decltype(queries) next_douts(memory);
  QuerySums<Shape> dq(memory);
  const ColumnTerms<Shape, decltype(douts)> terms{douts};

  typename Shape::Result dk;
  typename Shape::Result dv;
  float valid = 1;
  for (int item = walk.first_item; item < walk.end_item; ++item) {
    walk.enter_item(item);
    valid *= walk.validity();
    if (walk.begin >= walk.end) continue;
    Step step = walk.skip_hidden(Step{walk.first_head, walk.begin});
    if (step.head == walk.end_head) continue;
    await_tiles();
    keys.fetch(walk.rows(problem.k, problem.head_dim));
    values.fetch(walk.rows(problem.v, problem.value_dim));
    queries.fetch(walk.q_columns(step));
    if (kAll) fetch_douts<Shape>(douts, parameters, walk, step);
    await_tiles();
    keys.clear_arrived_gaps(walk.rows(problem.k, problem.head_dim));
    values.clear_arrived_gaps(walk.rows(problem.v, problem.value_dim));

    while (step.head < walk.end_head) {
      const Step next =
          walk.skip_hidden(step.query + walk.step < walk.end ? Step{step.head, step.query + walk.step}
                                                             : Step{step.head + 1, walk.begin});
      await_tiles();
      if (kAll) {
        next_queries.fetch(walk.q_columns(next));
        fetch_douts<Shape>(next_douts, parameters, walk, next);
      } else {
        fetch_douts<Shape>(douts, parameters, walk, step);
      }
      Scores scores;
      keys.dot(queries, scores);
      if (!kAll) await_tiles();
      const bool has_shifts = terms.have_shifts();  // Its loads hide behind the product.
      Scores gradients;
      values.dot(douts, gradients);

      walk.enter_head(step.head);
      const auto kept =
          differentiate<Shape>(scores, gradients, parameters.score_rule, walk, step.query, terms, has_shifts);
      const auto score_gradients = as_weights<T>(gradients);
      if constexpr (kAll) dq.share(score_gradients);
      queries.add_weighted(score_gradients, first_channel, dk);
      if (Shape::kMayDrop && problem.has_dropout)
        scores.for_each(
            [&](float& weight, int row, int column) { weight = kept(row, column) ? weight : 0.F; });
      const auto weights = as_weights<T>(scores);
      __syncthreads();
      if constexpr (kAll) {
        const GradientSums& sums = parameters.dq_sums;
        dq.add(keys, sums, walk.strip_of(sums, step), walk.end - step.query);
      } else {
        queries.fetch(walk.q_columns(next));
      }
      douts.add_weighted(weights, first_channel, dv);
      if (kAll) {
        queries.swap(next_queries);
        douts.swap(next_douts);
      }
      step = next;
    }
  }

  const SplitResults& splits = parameters.splits;
  const auto finish = [&](auto& sums, float factor, float* slots, const HeadsView& to, int64_t channels,
                          bool adds) {
    if (!to) return;
    sums.for_each([&](float& value, int, int) { value *= factor * valid; });
    store_result(sums, walk, slots, splits.width, keys, walk.rows(to, channels), first_channel, adds);
  };
  finish(dk, static_cast<float>(problem.scale), splits.values, problem.dk, problem.head_dim, walk.adds_dk);
  finish(dv, kept_scale(problem), parameters.dv_slots, problem.dv, problem.value_dim, walk.adds_dv);
}

}  // namespace seqkern::cuda::mma
