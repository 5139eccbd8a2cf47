#include "cuda/attention/mma/splits.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda::mma {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    split_merge_kernel(const __grid_constant__ ForwardParameters parameters,
                       const __grid_constant__ MergedViews views, int lanes, unsigned row_count) {
  const auto& [problem, scaling, work, splits] = parameters;
  const unsigned piece = (blockIdx.x * kThreads + threadIdx.x) / lanes;
  const int channel = piece % (splits.width / MergedRow::kChannels) * MergedRow::kChannels;
  const unsigned row = piece / (splits.width / MergedRow::kChannels);
  ptx::follow_previous_kernel();
  const MergedRow merged(splits, row * splits.count, row < row_count ? splits.count : 0, channel, lanes,
                         scaling);

  const auto q_len = static_cast<unsigned>(problem.q_len);
  const auto heads = static_cast<unsigned>(problem.q_heads);
  merged.write(views, row / q_len / heads, row / q_len % heads, row % q_len, problem.value_dim);
}

}  // namespace

void launch_split_merge(const Queue& queue, const ForwardParameters& parameters) {
  const AttentionProblem& problem = parameters.problem;
  const int64_t rows = problem.batch * problem.q_heads * problem.q_len;
  const int lanes = MergedRow::lanes_for(parameters.splits.count);
  const int64_t threads = rows * (parameters.splits.width / MergedRow::kChannels) * lanes;
  launch_following(queue, split_merge_kernel, {ceil_div(threads, kThreads), kThreads}, parameters,
                   MergedViews::of(problem), lanes, static_cast<unsigned>(rows));
}

}  // namespace seqkern::cuda::mma
