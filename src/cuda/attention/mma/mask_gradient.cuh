// The mask's gradient. A block owns a tile of it, and visits every tile of scores that is summed into that
// one. So it needs neither atomics nor room for the scores. Where that would leave too few blocks, several
// splits take turns at those tiles, and each writes to its own copy of the gradient, splits.width apart.
#pragma once

#include "cuda/attention/mma/score_gradient.cuh"
#include "cuda/attention/mma/shape.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda::mma {

// What a block visits along one dimension of the scores: its own indices, or all if the mask broadcasts.
struct Visited {
  int begin;
  int end;

  __device__ __forceinline__ Visited(int index, int64_t stride, int size, int step) {
    begin = index * step;
    end = stride == 0 ? size : min(begin + step, size);
  }

  __device__ __forceinline__ int size() const { return end - begin; }
};

// Sums the tile's rows or columns where the mask broadcasts, and writes the rest.
template <class Shape>
__device__ __forceinline__ void store_mask_gradient(typename Shape::Scores& total, const HeadsView& dmask,
                                                    int64_t offset, int rows, int columns) {
  constexpr int kPitch = Shape::kColumns + 1;
  auto* tile = reinterpret_cast<float*>(SharedMemory().take(0));
  __syncthreads();
  total.for_each([&](float& value, int row, int column) {
    tile[total.block_row(row) * kPitch + total.block_column(column)] = value;
  });
  const auto fold = [&](int lines, int line_step, int length, int step) {
    __syncthreads();
    if (threadIdx.x >= lines) return;
    float* line = tile + threadIdx.x * line_step;
#pragma unroll 1
    for (int index = 1; index < length; ++index) line[0] += line[index * step];
  };
  if (dmask.token_stride == 0) fold(Shape::kColumns, 1, Shape::kRows, kPitch);
  if (dmask.channel_stride == 0) fold(Shape::kRows, kPitch, Shape::kColumns, 1);
  __syncthreads();
  const int column = threadIdx.x % Shape::kColumns;
  if (column >= columns) return;
#pragma unroll 1
  for (int row = threadIdx.x / Shape::kColumns; row < rows; row += Shape::kThreads / Shape::kColumns) {
    store(dmask, offset + dmask.offset(0, 0, row, column), tile[row * kPitch + column]);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    mask_gradient_kernel(const __grid_constant__ BackwardParameters parameters) {
  using Scores = typename Shape::Scores;
  const AttentionBackwardProblem& problem = parameters.problem;
  const HeadsView& dmask = problem.dmask;

  const Job job(parameters.blocks);  // Its slice is a tile of keys.
  const Visited keys(job.slice, dmask.channel_stride, problem.k_len, Shape::kColumns);
  const Visited queries(job.tile, dmask.token_stride, problem.q_len, Shape::kRows);
  const Visited heads(job.head, dmask.head_stride, problem.q_heads, 1);
  const Visited items(job.item, dmask.batch_stride, problem.batch, 1);

  SharedMemory memory;
  SharedTile<Shape, Shape::kRows, TokenRows<>> left(memory);
  SharedTile<Shape, Shape::kColumns, TokenRows<>> right(memory);

  Scores total;
  float valid = 1;
  const int query_tiles = ceil_div(queries.size(), Shape::kRows);
  const int tiles = items.size() * heads.size() * query_tiles;
  // The splits take turns at the tiles of queries, unless there is only one.
  const bool splits_keys = tiles == 1;
  const int key_step = (splits_keys ? job.splits : 1) * Shape::kColumns;
  for (int tile = splits_keys ? 0 : job.split; tile < tiles; tile += job.splits) {
    const int item = items.begin + tile / query_tiles / heads.size();
    const int head = heads.begin + tile / query_tiles % heads.size();
    const int query = queries.begin + tile % query_tiles * Shape::kRows;
    const Span sequence = Span::of_item(problem, item);
    valid *= validity(problem, sequence.valid);
    const GroupedQueries rows{item, head, Divisor(), query, min(queries.end - query, Shape::kRows)};
    const KeyWalk<Shape> walk(problem, parameters.blocks, rows, head / parameters.blocks.group, sequence);
    const RowTerms<Scores> terms(parameters.terms, walk);
    const int first_key = max(keys.begin, walk.begin) + (splits_keys ? job.split * Shape::kColumns : 0);
    for (int key = first_key; key < min(keys.end, walk.end); key += key_step) {
      if (!shows_any(walk.kind(key))) continue;
      const auto multiply = [&](const ConstHeadsView& by_query, const ConstHeadsView& by_key,
                                int64_t channels) {
        left.fetch(token_rows(by_query, item, head, query, queries.end, channels));
        right.fetch(walk.columns(by_key, key, channels));
        Scores products;
        left.dot(right, products);
        return products;
      };
      Scores scores = multiply(problem.q, problem.k, problem.head_dim);
      Scores gradients = multiply(problem.dout, problem.v, problem.value_dim);
      differentiate<Shape>(scores, gradients, parameters.score_rule, walk, key, terms);
      total.for_each([&](float& sum, int row, int column) { sum += gradients.at(row, column); });
    }
  }

  total.for_each([&](float& sum, int, int) { sum *= valid; });
  const int64_t corner = dmask.offset(items.begin, heads.begin, queries.begin, keys.begin);
  store_mask_gradient<Shape>(total, dmask, corner + job.split * parameters.splits.width,
                             dmask.token_stride == 0 ? 1 : queries.size(),
                             dmask.channel_stride == 0 ? 1 : keys.size());
}

}  // namespace seqkern::cuda::mma
