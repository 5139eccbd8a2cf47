// The loop of the backward passes that keep a tile of queries and their dout, and stream keys and values.
#pragma once

#include "cuda/attention/mma/shape.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

template <class Shape, class Walk>
struct KeySweep {
  const AttentionBackwardProblem& problem;
  const Walk& walk;
  int key;
  SharedTile<Shape, Shape::kRows, decltype(walk.q_rows(problem.q))> queries;
  decltype(queries) douts;
  SharedTile<Shape, Shape::kColumns, decltype(walk.columns(problem.k, 0, 0))> keys;
  decltype(keys) values;

  __device__ __forceinline__ KeySweep(SharedMemory& memory, const AttentionBackwardProblem& of_problem,
                                      const Walk& of_walk)
      : problem(of_problem),
        walk(of_walk),
        key(walk.skip_hidden(walk.begin)),
        queries(memory),
        douts(memory),
        keys(memory),
        values(memory) {
    values.fetch(walk.columns(problem.v, key, problem.value_dim));
    douts.fetch(walk.rows(problem.dout, problem.value_dim));
    queries.fetch(walk.q_rows(problem.q));
  }

  // Calls visit(q.k, dout.v, first key) for each tile. Copies may still be under way afterwards.
  template <class Visit>
  __device__ __forceinline__ void run(Visit visit) {
    while (key < walk.end) {
      const int next = walk.skip_hidden(key + walk.step);
      values.clear_gaps(walk.columns(problem.v, key, problem.value_dim));
      await_tiles();
      keys.fetch(walk.columns(problem.k, key, problem.head_dim));
      typename Shape::Scores gradients;
      douts.dot(values, gradients);

      keys.clear_gaps(walk.columns(problem.k, key, problem.head_dim));
      await_tiles();
      values.fetch(walk.columns(problem.v, next, problem.value_dim));
      typename Shape::Scores scores;
      queries.dot(keys, scores);
      visit(scores, gradients, key);
      key = next;
    }
  }
};

}  // namespace seqkern::cuda::mma
