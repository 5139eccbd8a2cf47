// The life of dq's sums, which idle warps clear just before a head's jobs and round just after them, while
// they are in L2. Kernels of their own would add up to a third to the time of short jobs.
#pragma once

#include "cuda/attention/hopper/backward/clearing.cuh"
#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/backward/turns.cuh"
#include "cuda/attention/round_strip.cuh"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::backward {

// Before a job adds to its sums. It waits only for jobs with lower tickets.
__device__ __forceinline__ void await_zeros(const Arguments& arguments, const Job& job) {
  const int key_head = uniform(job.key_head);
  if (key_head < arguments.jobs.heads_ahead) return;
  wait_for_turn(arguments.workspace.cleared_strips[key_head],
                arguments.jobs.group.value() * strips_of_each_head(job));
}

// A warp of its own, since the fence of a report would hold up those that compute dQ.
template <class Config>
__device__ __forceinline__ void report_jobs(const Arguments& arguments, Storage<Config>& shared) {
  ptx::RingPosition<Storage<Config>::kJobStages> position;
  for_each_job(shared, [&](const Job& job) {
    const int later = uniform(job.key_head) + arguments.jobs.heads_ahead;
    if (Config::Walk::kClearsSums && later < arguments.jobs.key_heads) {
      const int cleared = clear_share(arguments, later, uniform(job.place),
                                      uniform(arguments.jobs.of_each_key_head(job, Config::kJobKeys)));
      count_up(arguments.workspace.cleared_strips[later], cleared);
    }
    shared.added[position.stage].wait(position.lap);
    position.advance();
    count_up(arguments.workspace.finished_jobs[job.key_head], 1);
  });
}

// L2 then need not write a strip that the warp has read back to memory.
__device__ __forceinline__ void discard(const GradientSums& sums, uint32_t strip) {
  constexpr uint32_t kLineChannels = 128 / sizeof(float) / GradientSums::kStripRows;
  __syncwarp();
#pragma unroll 1
  for (uint32_t channel = threadIdx.x % kWarpSize * kLineChannels; channel < sums.channels;
       channel += kWarpSize * kLineChannels)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(sums.fragment(strip, channel)) : "memory");
}

// Any whole warp may call it. It waits only for jobs, which no block leaves untaken.
template <class Config>
__device__ __forceinline__ void round_finished_strips(const Arguments& arguments, Storage<Config>& shared) {
  using Walk = typename Config::Walk;
  const AttentionBackwardProblem& problem = arguments.problem;
  const GradientSums& sums = arguments.workspace.dq.sums;
  if (!sums) return;
  const int blocks = uniform(Walk::working_blocks(arguments));
  while (true) {
    const int taken = uniform(threadIdx.x % kWarpSize == 0 ? atomicAdd(&shared.tiles_taken, 1) : 0);
    const Work work = arguments.rows.work(taken * blocks + blockIdx.x);
    if (!work.exists()) return;
    const Span sequence = arguments.rows.sequence(work.item, problem);
    int row = work.tile * kStepQueries;
    const int end = min(row + kStepQueries, sequence.q_len);
    if (row >= end) continue;
    const int key_head = work.item * static_cast<int>(problem.kv_heads) + work.head / arguments.jobs.group;
    wait_for_count(arguments.workspace.finished_jobs[key_head],
                   Walk::jobs_of_key_head(arguments, shared, sequence));
    const float factor = arguments.scale * Walk::validity(arguments, sequence);
    uint32_t strip = sums.strip_of(sequence.index, sequence.q_origin, work.head, row);
#pragma unroll 1
    for (; row < end; row += GradientSums::kStripRows, ++strip) {
      round_strip<typename Config::T>(sums, strip, factor, problem.dq, sequence.q_origin, work.head,
                                      InOrder{row, end}, strips_of_each_head(sequence) == 0);
      discard(sums, strip);
    }
  }
}

}  // namespace seqkern::cuda::hopper::backward
