// The gradient of a distance bias: the sums of the scores' gradients along their diagonals.
//
// A block takes a fixed share of one head's tiles of queries, and each of its warps adds to a table of its
// own. So the sums have a fixed order.
#pragma once

#include "cuda/attention/mma/key_sweep.cuh"
#include "cuda/attention/mma/score_gradient.cuh"

namespace seqkern::cuda::mma {

// One warp's table.
template <class Shape>
class DiagonalSums {
  using Scores = typename Shape::Scores;
  static constexpr int kWarpRows = 16 * Shape::kM;

 public:
  static constexpr int kLength = Shape::kTiling.diagonal_line();

  __device__ __forceinline__ DiagonalSums(float* table, int columns, float start)
      : table_(table), last_column_(columns - 1) {
    for (int column = lane(); column < columns; column += kWarpSize) table[column] = start;
    __syncwarp();
  }

  // `corner` is the column of the warp's first score, before it is clipped. `lines` is room for 8 of kLength.
  __device__ __forceinline__ void add(Scores& gradients, int corner, float* lines) {
    const bool is_before = corner + Shape::kColumns - 1 <= 0;
    if (is_before || corner - (kWarpRows - 1) >= last_column_) {
      float sums[2] = {};
      gradients.for_each([&](float& gradient, int row, int) { sums[row % 2] += gradient; });
      add_beyond(is_before, sums[0] + sums[1]);
      return;
    }

    // A lane's rows are 8 apart, as its pairs of columns are. So it first adds those of the same diagonal.
    float pairs[kLength / 8][2] = {};
    gradients.for_each([&](float& gradient, int row, int column) {
      pairs[column / 2 + Scores::kLaneRows - 1 - row][column % 2] += gradient;
    });
#pragma unroll
    for (int pair = 0; pair < kLength / 8; ++pair) {
      reinterpret_cast<float2*>(lines + lane() / 4 * kLength + 8 * pair)[lane() % 4] = {pairs[pair][0],
                                                                                        pairs[pair][1]};
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWarpRows + Shape::kColumns - 1; first += kWarpSize) {
      const int diagonal = first + lane();
      float sum = 0;
#pragma unroll
      for (int line = 0; line < 8; ++line) {
        const unsigned place = diagonal + line - 7;
        if (place < kLength) sum += lines[line * kLength + place];
      }
      const int column = corner - (kWarpRows - 1) + diagonal;
      const bool is_inside = column > 0 && column < last_column_;
      ptx::add_to_global(table_ + column, sum, is_inside && diagonal < kWarpRows + Shape::kColumns - 1);
      add_beyond(column <= 0, is_inside ? 0 : sum);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish() const {
    const float before = sum_over_lanes(before_, kWarpSize);
    const float after = sum_over_lanes(after_, kWarpSize);
    if (lane() != 0) return;
    table_[0] += before;
    table_[last_column_] += after;
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ void add_beyond(bool is_before, float sum) {
    before_ += is_before ? sum : 0;
    after_ += is_before ? 0 : sum;
  }

  float* table_;
  int last_column_;
  float before_ = 0;  // The two ends of the table take most, and so wait in registers.
  float after_ = 0;
};

// The tile of queries that has this number in its head, and its sequence. It may have no queries.
// A listing would number the tiles differently from run to run.
template <int kRows>
__device__ __forceinline__ Span find_tile(const AttentionInputs& inputs, int run, int& first_query) {
  int index = 0;
  if (inputs.packing) {
    const auto first_run = [&](int of) {
      return of + static_cast<int>(clamped(inputs.packing.q_starts.integer(of), 0, inputs.q_len)) / kRows;
    };
    for (int end = static_cast<int>(inputs.batch); end - index > 1;) {
      const int middle = index + (end - index) / 2;
      (first_run(middle) <= run ? index : end) = middle;
    }
    first_query = (run - first_run(index)) * kRows;
  } else {
    const int tiles = ceil_div(inputs.q_len, kRows);
    index = run / tiles;
    first_query = run % tiles * kRows;
  }
  return Span::of(inputs.sequence(index));
}

// The schedule has a work for each head and share, and splits.values has (shares, warps, heads, columns).
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    bias_gradient_kernel(const __grid_constant__ BackwardParameters parameters) {
  using Scores = typename Shape::Scores;
  const AttentionBackwardProblem& problem = parameters.problem;
  const Job job(parameters.blocks);
  const int warp = threadIdx.x / kWarpSize;

  bool is_valid = true;
#pragma unroll 1
  for (int index = job.tile * Shape::kThreads + threadIdx.x; index < problem.batch;
       index += job.tiles * Shape::kThreads)
    is_valid &= problem.sequence(index).valid;
  const int columns = parameters.splits.width;
  const int64_t table =
      (int64_t{job.tile} * (Shape::kThreads / kWarpSize) + warp) * problem.q_heads + job.head;
  DiagonalSums<Shape> sums(parameters.splits.values + table * columns, columns,
                           0 * validity(problem, __all_sync(kAllLanes, is_valid)));

  const int runs = problem.packing ? problem.q_len / Shape::kRows + problem.batch
                                   : ceil_div(problem.q_len, Shape::kRows) * problem.batch;
  // Every other round goes backwards, which evens out the tiles of a causal call.
  for (int round = 0; round * job.tiles < runs; ++round) {
    const int run = round * job.tiles + (round % 2 == 0 ? job.tile : job.tile_from_end());
    if (run >= runs) break;
    int first;
    const Span sequence = find_tile<Shape::kRows>(problem, run, first);
    if (first < 0 || first >= sequence.q_len) continue;
    const GroupedQueries rows{sequence.q_origin, job.head, Divisor(), first,
                              min(sequence.q_len - first, Shape::kRows)};
    const KeyWalk<Shape> walk(problem, parameters.blocks, rows, job.head / parameters.blocks.group, sequence);
    SharedMemory memory;
    KeySweep<Shape, KeyWalk<Shape>> sweep(memory, problem, walk);
    float* lines = reinterpret_cast<float*>(memory.take(0)) + warp * 8 * sums.kLength;
    const RowTerms<Scores> terms(parameters.terms, walk);
    sweep.run([&](Scores& scores, Scores& gradients, int key) {
      differentiate<Shape>(scores, gradients, parameters.score_rule, walk, key, terms);
      sums.add(gradients, columns / 2 + key - (first + warp * 16 * Shape::kM) - walk.position, lines);
    });
    await_tiles();
  }
  sums.finish();
}

}  // namespace seqkern::cuda::mma
