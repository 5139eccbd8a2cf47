// Longformer's jobs are short, and a kernel of its own that rounded dq would add a sixth to their time. So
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
  count_up(arguments.finished_shares[job.item * arguments.dq.sums.heads + job.kv_head]);
}

struct QueryFactor : InOrder {
  const Arguments& arguments;

  __device__ __forceinline__ float operator()(int item) const {
    return arguments.scale * validity(arguments.problem, {.valid = arguments.tokens.is_valid(item)});
  }
};

// Any whole warp may call it. It waits only for jobs, which no block leaves untaken.
template <class Config>
__device__ __forceinline__ void round_finished_strips(const Arguments& arguments, Storage<Config>& shared) {
  const GradientSums& sums = arguments.dq.sums;
  if (!sums) return;
  const LongformerSchedule schedule{arguments.schedule, arguments.problem, arguments.tokens,
                                    shared.gathered_tiles};
  const int shares = uniform(schedule.jobs() / arguments.schedule.lanes * kWarpgroupWarps);
  const int blocks = uniform(arguments.division.working_blocks(gridDim.x, arguments.tokens));
  while (true) {
    const int taken = uniform(threadIdx.x % kWarpSize == 0 ? atomicAdd(&shared.strips_taken, 1) : 0);
    const uint32_t strip = taken * blocks + blockIdx.x;
    if (strip >= sums.strips()) return;
    wait_for_count(arguments.finished_shares[strip / sums.strips_per_head], shares);
    round_strip<typename Config::T>(sums, strip, arguments.problem.dq, QueryFactor{{}, arguments});
  }
}

}  // namespace seqkern::cuda::hopper::backward
