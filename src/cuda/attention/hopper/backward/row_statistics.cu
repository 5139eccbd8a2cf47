#include "cuda/attention/hopper/backward/clearing.cuh"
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

template <class T, bool kInPieces>
__global__ void __launch_bounds__(kThreads, kInPieces ? 6 : 4)
    row_statistics_kernel(const __grid_constant__ Arguments arguments, uint32_t zeros_per_block,
                          uint32_t clearing_blocks, uint32_t sure_tickets) {
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
  ptx::let_next_kernel_start();
  // Backwards, so that what the next kernel reads first is still in L2. Those that may have no work go last.
  const uint32_t ticket = blockIdx.x < sure_tickets ? sure_tickets - 1 - blockIdx.x : blockIdx.x;
  const Workspace& workspace = arguments.workspace;
  const int64_t first_zero = int64_t{ticket} * zeros_per_block;
  const int64_t zeros_end = lesser(first_zero + zeros_per_block, workspace.zero_count / sizeof(uint4));
  for (int64_t i = first_zero + threadIdx.x; i < zeros_end; i += kThreads)
    reinterpret_cast<uint4*>(workspace.zeros)[i] = {};
  if (workspace.dq.sums && ticket < clearing_blocks) {
    constexpr int kWarps = kThreads / kWarpSize;
    const uint32_t heads = arguments.jobs.heads_ahead;
    clear_share(arguments, ticket % heads, ticket / heads * kWarps + threadIdx.x / kWarpSize,
                clearing_blocks / heads * kWarps);
  }
  const Work work = arguments.rows.work(ticket);
  if (!work.exists()) return;

  const AttentionBackwardProblem& problem = arguments.problem;
  const RowStatistics& statistics = workspace.statistics;
  const Span sequence = arguments.rows.sequence(work.item, problem);
  const int origin = sequence.q_origin;
  const int head = work.head;
  const int first_row = work.tile * StepStatistics::kRows + threadIdx.x / kLanesPerQuery;
  const int lane = threadIdx.x % kLanesPerQuery;
  const auto row_in = [&](int pass) { return min(first_row + pass * kRowsPerPass, sequence.q_len - 1); };
  // Lane i finishes the row of pass i.
  const int row = first_row + lane * kRowsPerPass;
  const RowLse lse = lane < kPasses && row < sequence.q_len ? RowLse(problem, origin, head, row) : RowLse{};

  float sums[kPasses] = {};
  if constexpr (kInPieces) {
#pragma unroll 1
    for (int channel = lane * 8; channel < problem.value_dim; channel += kLanesPerQuery * 8) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        sums[pass] += dot_of_piece<T>(problem, origin, head, row_in(pass), channel);
    }
  }
  float sum = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    sums[pass] = kInPieces ? sum_over_lanes(sums[pass], kLanesPerQuery)
                           : dout_dot_out<kLanesPerQuery>(problem, false, origin, head, row_in(pass));
    if (lane == pass) sum = sums[pass];
  }
  if (lane >= kPasses) return;
  if (lse.value == -INFINITY || Refinement(problem).refines(lse.value)) ptx::await_previous_kernel();
  const Terms terms = terms_of(problem, arguments.score_rule.late, origin, head, row, lse, sum);
  write_statistics(statistics, problem, sequence.index, origin, head, row, lse.value, terms);
  if (row >= sequence.q_len) return;
  write_sink_gradient(problem, arguments.score_rule.late, origin, head, row, lse, terms);
  if (lse.value != -INFINITY) return;
  if (is_wild(problem.q, problem.q.at(origin, head, row), problem.head_dim, true) ||
      is_wild(problem.dout, problem.dout.at(origin, head, row), problem.value_dim, true))
    report(statistics, mma::kHasWildEmptyRows);
}

}  // namespace

void compute_row_statistics(const Queue& queue, const Arguments& arguments) {
  const AttentionBackwardProblem& problem = arguments.problem;
  const auto zero_count = static_cast<int64_t>(arguments.workspace.zero_count / sizeof(uint4));
  const int64_t blocks = greater(arguments.rows.tickets(), ceil_div(zero_count, kMostZerosPerBlock));
  // A block for each tile of a key head's queries.
  const int64_t heads = arguments.jobs.heads_ahead;
  const int64_t clearing_blocks =
      heads * lesser(blocks / heads, problem.group_size() * ceil_div(problem.q_len, StepStatistics::kRows));
  const int64_t sure_tickets =
      problem.packing ? problem.q_heads * (problem.q_len / StepStatistics::kRows) : blocks;
  const auto kernel = !has_terms_in_pieces(problem)  ? row_statistics_kernel<void, false>
                      : problem.dtype == DType::kF16 ? row_statistics_kernel<Float16, true>
                                                     : row_statistics_kernel<BFloat16, true>;
  launch_following(queue, kernel, {blocks, kThreads}, arguments,
                   static_cast<uint32_t>(round_up(ceil_div(zero_count, blocks), kWarpSize)),
                   static_cast<uint32_t>(clearing_blocks), static_cast<uint32_t>(sure_tickets));
}

}  // namespace seqkern::cuda::hopper::backward
