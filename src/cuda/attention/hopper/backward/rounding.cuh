// A kernel of its own that rounded dq would add up to a fifth to the time of short jobs. So
// idle warps round each head as soon as its jobs have ended, while its sums are still in L2.
#pragma once

#include "cuda/attention/hopper/backward/longformer_schedule.h"
#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"
#include "cuda/attention/round_strip.cuh"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::backward {

// Each warp that computes dQ calls it after each job.
__device__ __forceinline__ void report_share(const Arguments& arguments, const Job& job) {
  ptx::bulk_wait_written();
  count_up(arguments.finished_shares[job.item * static_cast<int>(arguments.problem.kv_heads) + job.kv_head]);
}

template <class Config>
struct QueryFactor : InOrder {
  const Arguments& arguments;

  __device__ __forceinline__ float operator()(int item) const {
    return arguments.scale * item_validity<Config>(arguments, item);
  }
};

// Any whole warp may call it. It waits only for jobs, which no block leaves untaken.
template <class Config>
__device__ __forceinline__ void round_finished_strips(const Arguments& arguments, Storage<Config>& shared) {
  const GradientSums& sums = arguments.dq.sums;
  if (!sums) return;
  int jobs = arguments.schedule.jobs();
  int blocks = gridDim.x;
  if constexpr (Config::kIsLongformer) {
    jobs = LongformerSchedule{arguments.schedule, arguments.problem, arguments.tokens, shared.gathered_tiles}
               .jobs();
    blocks = uniform(arguments.division.working_blocks(blocks, arguments.tokens));
  }
  const uint32_t key_heads = sums.batch * static_cast<uint32_t>(arguments.problem.kv_heads);
  const int shares = uniform(jobs / key_heads * kWarpgroupWarps);
  const uint32_t strips_per_key_head = uniform(sums.strips() / key_heads);
  while (true) {
    const int taken = uniform(threadIdx.x % kWarpSize == 0 ? atomicAdd(&shared.strips_taken, 1) : 0);
    const uint32_t strip = taken * blocks + blockIdx.x;
    if (strip >= sums.strips()) return;
    wait_for_count(arguments.finished_shares[strip / strips_per_key_head], shares);
    round_strip<typename Config::T>(sums, strip, arguments.problem.dq, QueryFactor<Config>{{}, arguments});
  }
}

}  // namespace seqkern::cuda::hopper::backward
