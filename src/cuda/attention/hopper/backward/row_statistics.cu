#include "cuda/attention/hopper/backward/row_statistics.cuh"
#include "cuda/attention/wild_rows.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::hopper::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerPass = kThreads / kLanesPerQuery;
constexpr int kPasses = StepStatistics::kRows / kRowsPerPass;
// Where there is much to clear and few rows, more blocks than the rows need keep the memory busy.
constexpr int64_t kMostZerosPerBlock = 16 * kThreads;

struct Arguments {
  AttentionBackwardProblem problem;
  float late;
  RowStatistics statistics;
  uint32_t tiles;
  uint4* zeros;
  int64_t zero_count;
  int64_t zeros_per_block;
};

template <class T, bool kInPieces>
__global__ void __launch_bounds__(kThreads, kInPieces ? 6 : 4)
    row_statistics_kernel(const __grid_constant__ Arguments arguments) {
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
  ptx::let_next_kernel_start();
  // Backwards, so that what the next kernel reads first is still in L2.
  const uint32_t tile = gridDim.x - 1 - blockIdx.x;
  const int64_t zeros_end = lesser((tile + 1) * arguments.zeros_per_block, arguments.zero_count);
  for (int64_t i = tile * arguments.zeros_per_block + threadIdx.x; i < zeros_end; i += kThreads) {
    arguments.zeros[i] = {};
  }
  if (tile >= arguments.tiles) return;

  const AttentionBackwardProblem& problem = arguments.problem;
  const RowStatistics& statistics = arguments.statistics;
  const uint32_t slice = tile / statistics.tiles_per_head;
  const uint32_t item = slice / statistics.heads;
  const uint32_t head = slice % statistics.heads;
  const int first_row =
      tile % statistics.tiles_per_head * StepStatistics::kRows + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;
  const auto row_in = [&](int pass) {
    return min(first_row + pass * kRowsPerPass, static_cast<int>(problem.q_len) - 1);
  };
  // Lane i finishes the row of pass i.
  const int row = first_row + lane * kRowsPerPass;
  const RowLse lse = lane < kPasses && row < problem.q_len ? RowLse(problem, item, head, row) : RowLse{};

  float sums[kPasses] = {};
  if constexpr (kInPieces) {
#pragma unroll 1
    for (int channel = lane * 8; channel < problem.value_dim; channel += kLanesPerQuery * 8) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        sums[pass] += dot_of_piece<T>(problem, item, head, row_in(pass), channel);
    }
  }
  float sum = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    sums[pass] = kInPieces ? sum_over_lanes(sums[pass], kLanesPerQuery)
                           : dout_dot_out<kLanesPerQuery>(problem, false, item, head, row_in(pass));
    if (lane == pass) sum = sums[pass];
  }
  if (lane >= kPasses) return;
  if (lse.value == -INFINITY || Refinement(problem).refines(lse.value)) ptx::await_previous_kernel();
  write_statistics(statistics, problem, item, head, row, lse.value,
                   terms_of(problem, arguments.late, item, head, row, lse, sum));
  if (lse.value != -INFINITY || row >= problem.q_len) return;
  if (is_wild(problem.q, problem.q.at(item, head, row), problem.head_dim, true) ||
      is_wild(problem.dout, problem.dout.at(item, head, row), problem.value_dim, true))
    report(statistics, mma::kHasWildEmptyRows);
}

}  // namespace

void compute_row_statistics(const Queue& queue, const AttentionBackwardProblem& problem,
                            const RowStatistics& statistics, std::span<std::byte> zeros) {
  const int64_t tiles = problem.batch * problem.q_heads * statistics.tiles_per_head;
  const auto zero_count = static_cast<int64_t>(zeros.size() / sizeof(uint4));
  const int64_t blocks = greater(tiles, ceil_div(zero_count, kMostZerosPerBlock));
  const Arguments arguments{.problem = problem,
                            .late = scaling_of(problem).late,
                            .statistics = statistics,
                            .tiles = static_cast<uint32_t>(tiles),
                            .zeros = reinterpret_cast<uint4*>(zeros.data()),
                            .zero_count = zero_count,
                            .zeros_per_block = round_up(ceil_div(zero_count, blocks), kWarpSize)};
  const auto kernel = !has_terms_in_pieces(problem)  ? row_statistics_kernel<void, false>
                      : problem.dtype == DType::kF16 ? row_statistics_kernel<Float16, true>
                                                     : row_statistics_kernel<BFloat16, true>;
  launch_following(queue, kernel, {blocks, kThreads}, arguments);
}

}  // namespace seqkern::cuda::hopper::backward
