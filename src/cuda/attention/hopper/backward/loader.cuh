// The thread that takes the backward's jobs and has their tiles fetched. Under a mask, its whole warp helps.
#pragma once

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/hopper/backward/masked_steps.cuh"
#include "cuda/attention/hopper/tile_bias.cuh"
#include "cuda/attention/hopper/windows.h"

namespace seqkern::cuda::hopper::backward {

template <class Config>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments& arguments, Storage<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    while (const Job* job = take_job()) {
      if constexpr (Config::kHasNotes) {
        load_shown_steps(*job);
      } else {
        bool has_keys = false;
        job->steps.for_each(arguments_.problem.deterministic, [&](int head, int query) {
          load_step(*job, head, query);
          if (!has_keys) load_keys(*job);
          has_keys = true;
        });
      }
    }
  }

 private:
  using Shared = Storage<Config>;

  // Always in the same lane, which alone knows its places in the rings of tiles.
  template <class Action>
  __device__ __forceinline__ static void alone(Action action) {
    if (!Config::kHasNotes || ptx::elect_one()) action();
    if constexpr (Config::kHasNotes) __syncwarp();
  }

  __device__ __forceinline__ const Job* take_job() {
    ptx::Mbarrier& published = shared_.job_ring.wait_empty(job_position_);
    Job& job = shared_.jobs[job_position_.stage];
    alone([&] {
      if (!Config::Walk::describe(arguments_, shared_, atomicAdd(arguments_.workspace.tickets, 1), job))
        job.steps.heads = 0;
    });
    const bool has_job = job.steps.heads != 0;
    if (Config::kHasNotes && has_job) {
      const int count = MaskedSteps<Config>(arguments_, job).count();
      alone([&] {
        job.shown_steps = count;
        if (count == 0) job.steps.tiles = 0;
        job.first_position = first_position(arguments_.problem, job);
      });
    }
    alone([&] { published.arrive(); });
    job_position_.advance();
    return has_job ? &job : nullptr;
  }

  __device__ __forceinline__ void load_shown_steps(const Job& job) {
    const MaskedSteps<Config> steps(arguments_, job);
    int last_head = -1;
    steps.for_each([&](int head, int query, uint32_t flags) {
      const TileBias bias =
          Config::kMayBias ? TileBias::find<kStepQueries, Config::kJobKeys>(
                                 arguments_.additions.bias, head, job.first_key - query - job.first_position)
                           : TileBias{};
#pragma unroll
      for (int group = 0; group < Config::kKeyGroups; ++group) {
        const QueryRange whole =
            job.steps_seeing_all(job.first_key + Config::first_row(group), ptx::kWgmmaRows);
        if (query < whole.begin || query >= whole.end) flags |= StepNote::kFirstIsPartial << group;
      }
      if (last_head < 0 || (head != last_head && arguments_.problem.mask.head_stride != 0))
        flags |= StepNote::kStartsHead;
      const int turn = arguments_.workspace.dq.turns ? steps.turn_at(head, query) : 0;
      alone([&] {
        shared_.step_ring.wait_empty(step_position_);
        const StepPlace place{head, query, turn, bias.corner};
        shared_.notes.of_steps[step_position_.stage] = {place, bias.line, flags};
        shared_.notes.for_dq[steps_taken_++ % Shared::kPlaces] = place;
        load_step(job, head, query);
        if (last_head < 0) load_keys(job);
      });
      last_head = head;
    });
  }

  // A job's first step goes ahead of them, as their room is the last to become free.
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
    shared_.advance_step(step_position_, arguments_);
  }

  const Arguments& arguments_;
  Shared& shared_;
  ptx::RingPosition<Shared::kJobStages> job_position_;
  ptx::RingPosition<Config::kKeyStages> key_position_;
  ptx::RingPosition<Config::kStepStages> step_position_;
  uint32_t steps_taken_ = 0;
};

}  // namespace seqkern::cuda::hopper::backward
