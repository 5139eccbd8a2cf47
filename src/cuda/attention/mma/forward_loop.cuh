// The forward. A block keeps a tile of queries, and refills its tiles of keys and values as soon as it has
// read them. Decoding is the same with blocks of one warp.
#pragma once

#include "cuda/attention/mma/modifiers.cuh"
#include "cuda/attention/mma/online_softmax.cuh"
#include "cuda/attention/mma/splits.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

// The registers hold the weighted values before they are divided by either sum.
template <class Shape, class Walk, class Tile, int kRows>
__device__ __forceinline__ void store_exact_rows(typename Shape::Result& result, const float (&plain)[kRows],
                                                 const float (&exact)[kRows], const AttentionProblem& problem,
                                                 const Walk& walk, Tile& tile, int first_channel) {
  using T = typename Shape::T;
  const HeadsView& view = exact_view(problem);
  if constexpr (!Shape::kStrided) {
    if (problem.out_remainder) {
      return tile.template store_pairs<Shape::kM, Shape::kSlice / 8>(
          walk.rows(view, problem.value_dim), first_channel, false, [&](int row, int column) {
            const float2 pair{result.at(row, column), result.at(row, column + 1)};
            return remainders_of<T>(pair * exact[row], pack<T>(pair.x * plain[row], pair.y * plain[row]));
          });
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (result.block_row(row) >= walk.row_count) continue;
    const int64_t start = walk.rows(view, problem.value_dim).offset(result.block_row(row));
#pragma unroll
    for (int column = 0; column < result.kLaneColumns; column += Shape::kStrided ? 1 : 2) {
      const int channel = first_channel + result.block_column(column);
      if (channel >= problem.value_dim) break;
      if constexpr (Shape::kStrided) {
        const float value = result.at(row, column) * plain[row];
        store_exact(view, start + channel * view.channel_stride, problem.dtype, value, value);
      } else {
        const float2 pair{result.at(row, column), result.at(row, column + 1)};
        *reinterpret_cast<float2*>(static_cast<float*>(view.data) + start + channel) = pair * exact[row];
      }
    }
  }
}

// Unless kMayBeExact, the problem wants no exact out.
template <class Shape, bool kMayBeExact = true, class Walk>
__device__ __forceinline__ void attend(const ForwardParameters& parameters, const Walk& walk,
                                       int first_channel) {
  using T = typename Shape::T;
  using Scores = typename Shape::Scores;
  const auto& [problem, score_rule, blocks, splits, pages] = parameters;

  SharedMemory memory;
  SharedTile<Shape, Shape::kRows, decltype(walk.q_rows(problem.q))> queries(memory);
  SharedTile<Shape, Shape::kColumns, decltype(walk.columns(problem.k, 0, 0))> keys(memory);
  decltype(keys) values(memory);
  keys.fetch(walk.columns(problem.k, walk.begin, problem.head_dim));
  queries.fetch(walk.q_rows(problem.q));
  values.fetch(walk.columns(problem.v, walk.begin, problem.value_dim));
  if constexpr (Walk::kHasModifiers && sizeof(T) == 4) {
    if (problem.channel_scale) queries.apply_channel_scale(problem.channel_scale);
  }

  typename Shape::Result result;
  OnlineSoftmax<T, Scores> softmax(score_rule);
  for (int key = walk.begin; key < walk.end; key += walk.step) {
    keys.clear_gaps(walk.columns(problem.k, key, problem.head_dim));
    values.clear_gaps(walk.columns(problem.v, key, problem.value_dim));
    await_tiles<1>();
    Scores scores;
    queries.dot(keys, scores);
    __syncthreads();
    keys.fetch(walk.columns(problem.k, key + walk.step, problem.head_dim));

    modify<Shape>(scores, score_rule, walk, key, [](float, int, int) {});
    softmax.admit(scores, result);
    if (problem.has_dropout) {
      KeptWeights<Scores> kept;
      kept.draw(walk, key);
      softmax.drop(scores, kept);
    }
    softmax.weigh(scores);

    await_tiles<1>();
    const auto weights = as_weights<T>(scores);
    values.add_weighted(weights, first_channel, result);
    // A branch would cost more than these few products.
    if constexpr (sizeof(T) == 2 && kMayBeExact) softmax.count_rounded(weights);
    __syncthreads();
    values.fetch(walk.columns(problem.v, key + walk.step, problem.value_dim));
  }

  const float valid = walk.validity();
  const float kept = kept_scale(problem);
  float factors[Scores::kLaneRows];
  float exact_factors[Scores::kLaneRows];
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    const float sum = softmax.sum(row) * valid;
    const float rounded_sum = softmax.rounded_sum(row) * valid;
    factors[row] = walk.split_count > 1 ? kept : kept * row_normaliser(sum);
    exact_factors[row] = kept * row_normaliser(rounded_sum);
    const int block_row = Scores::block_row(row);
    if (block_row >= walk.row_count || threadIdx.x % Scores::kLanesPerRow != 0 || first_channel != 0)
      continue;
    if (walk.split_count > 1) {
      splits.rows[walk.split_slot(block_row)] = {softmax.reference(row), sum, rounded_sum};
    } else if (problem.lse) {
      static_cast<float*>(problem.lse.data)[walk.rows(problem.lse, 1).offset(block_row)] =
          row_lse(softmax.reference(row), sum, score_rule.late, score_rule.damping);
    }
  }
  if constexpr (kMayBeExact && (sizeof(T) == 2 || Shape::kStrided)) {
    if (problem.wants_exact_out() && walk.split_count == 1) {
      store_exact_rows<Shape>(result, factors, exact_factors, problem, walk, queries, first_channel);
      if (!problem.out_remainder) return ptx::wait_for_copies();
    }
  }
  result.for_each([&](float& value, int row, int) { value *= factors[row]; });
  store_result(result, walk, splits.values, splits.width, queries, walk.rows(problem.out, problem.value_dim),
               first_channel);
}

}  // namespace seqkern::cuda::mma
