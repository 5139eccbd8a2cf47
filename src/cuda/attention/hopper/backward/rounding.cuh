// The life of dq's sums, which idle warps clear just before a head's jobs and round just after them, while
// they are in L2. Kernels of their own would add up to a third to the time of short jobs.
#pragma once

#include "cuda/attention/hopper/backward/longformer_schedule.h"
#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"
#include "cuda/attention/round_strip.cuh"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::backward {

__device__ __forceinline__ uint32_t key_head_of(const Arguments& arguments, const Job& job) {
  return job.item * static_cast<uint32_t>(arguments.problem.kv_heads) + job.kv_head;
}

__device__ __forceinline__ uint32_t jobs_per_key_head(const Schedule& schedule) {
  return schedule.key_tiles * schedule.head_shares * schedule.row_shares;
}

// A job's share of the sums of a later head.
__device__ __forceinline__ void clear_ahead(const Arguments& arguments, const Job& job) {
  const Schedule& schedule = arguments.schedule;
  const GradientSums& sums = arguments.dq.sums;
  const uint32_t strips = sums.strips_per_head * schedule.head_shares * schedule.share_heads;
  const uint32_t later = uniform(key_head_of(arguments, job)) + schedule.heads_ahead;
  if (later >= sums.batch * static_cast<uint32_t>(arguments.problem.kv_heads)) return;
#pragma unroll 1
  for (uint32_t strip = uniform(job.place); strip < strips; strip += jobs_per_key_head(schedule)) {
    auto* zeros =
        reinterpret_cast<float4*>(sums.fragment(later * strips + strip, 0)) + threadIdx.x % kWarpSize;
#pragma unroll 4
    for (uint32_t fragment = 0; fragment < sums.channels / GradientSums::kFragmentChannels; ++fragment)
      zeros[fragment * kWarpSize] = {};
  }
}

// Before a job adds to its sums. It waits only for jobs with lower tickets.
__device__ __forceinline__ void await_zeros(const Arguments& arguments, const Job& job) {
  const int clearer = uniform(key_head_of(arguments, job)) - arguments.schedule.heads_ahead;
  if (clearer >= 0) wait_for_turn(arguments.finished_jobs[clearer], jobs_per_key_head(arguments.schedule));
}

// A warp of its own, since the fence of a report would hold up those that compute dQ.
template <class Config>
__device__ __forceinline__ void report_jobs(const Arguments& arguments, Storage<Config>& shared) {
  ptx::RingPosition<Storage<Config>::kJobStages> position;
  for_each_job(shared, [&](const Job& job) {
    if constexpr (!Config::kIsLongformer) clear_ahead(arguments, job);
    shared.added[position.stage].wait(position.lap);
    position.advance();
    count_up(arguments.finished_jobs[key_head_of(arguments, job)]);
  });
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
  if (!sums || (arguments.flags & 1)) return;
  int jobs = arguments.schedule.jobs();
  int blocks = gridDim.x;
  if constexpr (Config::kIsLongformer) {
    jobs = LongformerSchedule{arguments.schedule, arguments.problem, arguments.tokens, shared.gathered_tiles}
               .jobs();
    blocks = uniform(arguments.division.working_blocks(blocks, arguments.tokens));
  }
  const uint32_t key_heads = sums.batch * static_cast<uint32_t>(arguments.problem.kv_heads);
  const int jobs_of_each = uniform(jobs / key_heads);
  const uint32_t strips_per_key_head = uniform(sums.strips() / key_heads);
  while (true) {
    const int taken = uniform(threadIdx.x % kWarpSize == 0 ? atomicAdd(&shared.strips_taken, 1) : 0);
    const uint32_t strip = taken * blocks + blockIdx.x;
    if (strip >= sums.strips()) return;
    if (strip % sums.strips_per_head * GradientSums::kStripRows >= sums.rows) continue;
    wait_for_count(arguments.finished_jobs[strip / strips_per_key_head], jobs_of_each);
    round_strip<typename Config::T>(sums, strip, arguments.problem.dq, QueryFactor<Config>{{}, arguments});
  }
}

}  // namespace seqkern::cuda::hopper::backward
