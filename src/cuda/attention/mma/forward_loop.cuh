// The forward. A block keeps a tile of queries, and refills its tiles of keys and values as soon as it has
// read them. Decoding is the same with blocks of one warp.
#pragma once

#include "cuda/attention/mma/cache_tiles.cuh"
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

// The shape whose tile of queries is the way out for a result of type U.
template <class Shape, class U>
struct OutShape : Shape {
  using T = U;
};

// Normalises and writes a block's rows, or leaves them in its slots.
template <class Shape, bool kMayBeExact, class Walk, class Softmax>
__device__ __forceinline__ void store_rows(typename Shape::Result& result, const Softmax& softmax,
                                           const ForwardParameters& parameters, const Walk& walk,
                                           int first_channel) {
  using Scores = typename Shape::Scores;
  const auto& [problem, score_rule, blocks, splits, pages] = parameters;
  const float valid = walk.validity();
  const float kept = kept_scale(problem);
  float factors[Scores::kLaneRows];
  float exact_factors[Scores::kLaneRows];
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    const int block_row = Scores::block_row(row);
    const float sum = softmax.sum(row) * valid;
    // Weights that were rounded with their values' scales in them have no sum to speak of.
    const float rounded_sum = Shape::kHasBytes ? sum : softmax.rounded_sum(row) * valid;
    const auto end = RowEnd::of(softmax.reference(row), sum, rounded_sum, score_rule,
                                walk.split_count > 1 ? -INFINITY : walk.sink(block_row));
    factors[row] = walk.split_count > 1 ? kept : kept * end.factor;
    exact_factors[row] = kept * end.exact_factor;
    if (block_row >= walk.row_count || threadIdx.x % Scores::kLanesPerRow != 0 || first_channel != 0)
      continue;
    if (walk.split_count > 1) {
      splits.rows[walk.split_slot(block_row)] = {softmax.reference(row), sum, rounded_sum};
    } else if (problem.lse) {
      static_cast<float*>(problem.lse.data)[walk.rows(problem.lse, 1).offset(block_row)] = end.lse;
    }
  }
  SharedMemory memory;
  SharedTile<Shape, Shape::kRows, decltype(walk.q_rows(problem.q))> tile(memory);
  if constexpr (kMayBeExact && (sizeof(typename Shape::T) == 2 || Shape::kStrided)) {
    if (problem.wants_exact_out() && walk.split_count == 1) {
      store_exact_rows<Shape>(result, factors, exact_factors, problem, walk, tile, first_channel);
      if (!problem.out_remainder) return ptx::wait_for_copies();
    }
  }
  result.for_each([&](float& value, int row, int) { value *= factors[row]; });
  store_result(result, walk, splits.values, splits.width, tile, walk.rows(problem.out, problem.value_dim),
               first_channel);
}

// Unless kMayBeExact, the problem wants no exact out.
template <class Shape, bool kMayBeExact = true, template <class, class> class Cache = CacheTiles, class Walk>
__device__ __forceinline__ void attend(const ForwardParameters& parameters, const Walk& walk,
                                       int first_channel) {
  using T = typename Shape::T;
  using Scores = typename Shape::Scores;
  const AttentionProblem& problem = parameters.problem;

  SharedMemory memory;
  SharedTile<Shape, Shape::kRows, decltype(walk.q_rows(problem.q))> queries(memory);
  Cache<Shape, Walk> cache(memory, walk, first_channel);
  int key = walk.skip_hidden(walk.begin);
  cache.find(key);
  cache.fetch_keys(key);
  queries.fetch(walk.q_rows(problem.q));
  cache.fetch_values(key);
  cache.prepare(queries);

  typename Shape::Result result;
  OnlineSoftmax<T, Scores> softmax(parameters.score_rule);
  while (key < walk.end) {
    const int next = walk.skip_hidden(key + walk.step);
    cache.find(next);
    cache.clear_gaps(key);
    await_tiles<1>();
    Scores scores;
    cache.multiply(queries, scores);
    __syncthreads();
    cache.fetch_keys(next);

    modify<Shape>(scores, parameters.score_rule, walk, key, [](float, int, int) {});
    softmax.admit(scores, cache.rescaled(result));
    if (Shape::kMayDrop && problem.has_dropout) {
      KeptWeights<Scores> kept;
      kept.draw(walk, key);
      softmax.drop(scores, kept);
    }
    softmax.weigh(scores);

    await_tiles<1>();
    const auto weights = cache.add_weighted(scores, result);
    // A branch would cost more than these few products.
    if constexpr (sizeof(T) == 2 && kMayBeExact && !Shape::kHasBytes) softmax.count_rounded(weights);
    __syncthreads();
    cache.fetch_values(next);
    key = next;
  }

  cache.finish(result);
  if constexpr (Shape::kHasBytes) {
    if (problem.dtype == DType::kBF16)
      return store_rows<OutShape<Shape, BFloat16>, true>(result, softmax, parameters, walk, first_channel);
  }
  store_rows<Shape, kMayBeExact>(result, softmax, parameters, walk, first_channel);
}

}  // namespace seqkern::cuda::mma
