// The thread that takes the backward's jobs and has their tiles fetched.
#pragma once

#include "cuda/attention/hopper/backward/longformer_schedule.h"
#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/key_gaps.h"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::backward {

template <class Config>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments& arguments, Storage<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    while (const Job* job = take_job()) {
      // The first step goes ahead of the keys, whose room is the last to become free.
      bool has_keys = false;
      job->steps.for_each([&](int head, int query) {
        load_step(*job, head, query);
        if (!has_keys) load_keys(*job);
        has_keys = true;
      });
    }
  }

 private:
  using Shared = Storage<Config>;

  __device__ __forceinline__ const Job* take_job() {
    ptx::Mbarrier& published = shared_.job_ring.wait_empty(job_position_);
    Job& job = shared_.jobs[job_position_.stage];
    const bool has_job = describe(atomicAdd(arguments_.tickets, 1), job);
    if (!has_job) job.steps.heads = 0;
    published.arrive();
    job_position_.advance();
    return has_job ? &job : nullptr;
  }

  // False if the ticket is past the last job.
  __device__ __forceinline__ bool describe(int ticket, Job& job) const {
    const AttentionInputs& inputs = arguments_.problem;
    if constexpr (Config::kIsLongformer) {
      const LongformerSchedule schedule{arguments_.schedule, inputs, arguments_.tokens,
                                        shared_.gathered_tiles};
      if (ticket >= schedule.jobs()) return false;
      job = schedule.job(ticket);
    } else {
      if (ticket >= arguments_.schedule.jobs()) return false;
      job = arguments_.schedule.job(ticket, inputs);
      hide_unseen_keys(job);
    }
    job.validity = item_validity<Config>(arguments_, job.item);
    return true;
  }

  // They may hold NaN, which a weight of 0 would not keep out of the sums. Past the tensor's end are zeros.
  __device__ __forceinline__ void hide_unseen_keys(Job& job) const {
    const AttentionInputs& inputs = arguments_.problem;
    const Gaps gaps = key_gaps(inputs, job.item, job.kv_head, 0);
#pragma unroll 1
    for (int key = job.first_key; key < min(job.first_key + Config::kJobKeys, static_cast<int>(inputs.k_len));
         key += 32) {
      const auto before = [&](int end) { return __funnelshift_lc(~0U, 0, max(end - key, 0)); };
      job.hidden[(key - job.first_key) / 32] =
          before(job.first_shift) | (before(inputs.k_len) & ~before(job.key_count)) |
          (Config::kMayMask && gaps.bits ? gaps.bits[gaps.first_word + key / 32] : 0);
    }
  }

  __device__ __forceinline__ void load_keys(const Job& job) {
    ptx::Mbarrier& loaded = shared_.key_ring.wait_empty(key_position_);
    auto& keys = shared_.keys[key_position_.stage];
    const ptx::BoxOrigin origin{job.item, job.kv_head, job.first_key, 0};
    if (Config::kIsLongformer && job.is_gathered) {
      loaded.arrive();  // Their readers fetch them.
    } else {
      loaded.arrive_expecting(sizeof(keys.k) + sizeof(keys.v));
      keys.k.load(arguments_.k, origin, loaded);
      keys.v.load(arguments_.v, origin, loaded);
    }
    key_position_.advance();
  }

  __device__ __forceinline__ void load_step(const Job& job, int head, int query) {
    ptx::Mbarrier& loaded = shared_.step_ring.wait_empty(step_position_);
    StepStatistics& statistics = shared_.statistics[step_position_.stage];
    auto& tiles = shared_.queries[step_position_.stage];
    const ptx::BoxOrigin origin{job.item, head, query, 0};
    loaded.arrive_expecting(sizeof(tiles) + sizeof(statistics));
    tiles.q.load(arguments_.q, origin, loaded);
    tiles.dout.load(arguments_.dout, origin, loaded);
    ptx::bulk_load(ptx::shared_address(&statistics), &arguments_.statistics.tile_of(job.item, head, query),
                   sizeof(statistics), loaded);
    step_position_.advance();
  }

  const Arguments& arguments_;
  Shared& shared_;
  ptx::RingPosition<Shared::kJobStages> job_position_;
  ptx::RingPosition<Config::kKeyStages> key_position_;
  ptx::RingPosition<Config::kStepStages> step_position_;
};

}  // namespace seqkern::cuda::hopper::backward
