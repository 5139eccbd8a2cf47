// The thread that takes the backward's jobs and has their tiles fetched.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"
#include "cuda/attention/hopper/windows.h"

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
    const bool has_job =
        Config::Walk::describe(arguments_, shared_, atomicAdd(arguments_.workspace.tickets, 1), job);
    if (!has_job) job.steps.heads = 0;
    published.arrive();
    job_position_.advance();
    return has_job ? &job : nullptr;
  }

  __device__ __forceinline__ void load_keys(const Job& job) {
    ptx::Mbarrier& loaded = shared_.key_ring.wait_empty(key_position_);
    auto& keys = shared_.keys[key_position_.stage];
    const Window window = Window::of_keys(arguments_.problem, job);
    const ptx::BoxOrigin origin{window.batch, job.kv_head, job.first_key + window.shift, 0};
    if (Config::kGathers && job.is_gathered) {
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
    const Window window = Window::of_queries(arguments_.problem, job);
    const ptx::BoxOrigin origin{window.batch, head, query + window.shift, 0};
    loaded.arrive_expecting(sizeof(tiles) + sizeof(statistics));
    tiles.q.load(arguments_.q, origin, loaded);
    tiles.dout.load(arguments_.dout, origin, loaded);
    ptx::bulk_load(ptx::shared_address(&statistics),
                   &arguments_.workspace.statistics.tile_of(job.index, job.q_origin, head, query),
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
