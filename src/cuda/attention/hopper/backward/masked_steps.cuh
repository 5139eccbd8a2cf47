// The steps of a job that a mask does not hide. A whole warp looks at 32 of them at a time.
#pragma once

#include "cuda/attention/hopper/backward/storage.cuh"

namespace seqkern::cuda::hopper::backward {

template <class Config>
class MaskedSteps {
 public:
  __device__ __forceinline__ MaskedSteps(const Arguments& arguments, const Job& job)
      : tiles_(arguments.additions.tiles), is_deterministic_(arguments.problem.deterministic), job_(job) {}

  __device__ __forceinline__ int count() const {
    const QuerySteps& steps = job_.steps;
    if (!Config::kMayMask || !tiles_) return steps.heads * steps.tiles;
    const bool heads_differ = tiles_.head_stride != 0;
    int count = 0;
#pragma unroll 1
    for (int head = 0; head < (heads_differ ? steps.heads : 1); ++head) {
#pragma unroll 2
      for (int tile = lane(); tile < steps.tiles; tile += kWarpSize)
        count +=
            shows(kinds_at(steps.first_head + head, steps.first_query + tile * kStepQueries, job_.first_key));
    }
    return __reduce_add_sync(kAllLanes, count) * (heads_differ ? 1 : steps.heads);
  }

  // Calls visit(head, first query, kinds), in the order of QuerySteps.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const QuerySteps& steps = job_.steps;
    QuerySteps::Step own = steps.first();
#pragma unroll 1
    for (int stride = lane();; stride = kWarpSize) {
      own = steps.after(own, stride, is_deterministic_);
      if (!__any_sync(kAllLanes, steps.has(own))) return;
      // The kinds fit below the query.
      const uint32_t noted = steps.has(own) ? own.query | kinds_at(own.head, own.query, job_.first_key) : 0;
#pragma unroll 1
      for (uint32_t lanes = __ballot_sync(kAllLanes, shows(noted)); lanes != 0; lanes &= lanes - 1) {
        const int from = __ffs(lanes) - 1;
        const uint32_t step = __shfl_sync(kAllLanes, noted, from);
        visit(__shfl_sync(kAllLanes, own.head, from), step - step % kStepQueries, step % kStepQueries);
      }
    }
  }

  // As Job::turn_at, without the jobs that skip this step.
  __device__ __forceinline__ int turn_at(int head, int query) const {
    const int in_band = job_.turn_at(query, Config::kJobKeys);
    int count = 0;
#pragma unroll 1
    for (int back = lane(); back < in_band; back += kWarpSize)
      count += shows(kinds_at(head, query, job_.first_key - (back + 1) * Config::kJobKeys));
    return __reduce_add_sync(kAllLanes, count);
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ static bool shows(uint32_t kinds) { return shows_any(kinds | kinds >> 2); }

  // As in a StepNote.
  __device__ __forceinline__ uint32_t kinds_at(int head, int query, int key) const {
    if (!Config::kMayMask || !tiles_) return kWholeTile | kWholeTile << 2;
    return tiles_.at(job_.index, head, query, key) |
           tiles_.at(job_.index, head, query, key + Config::kJobKeys - MaskTiles::kSize) << 2;
  }

  const MaskTiles& tiles_;
  const bool& is_deterministic_;
  const Job& job_;
};

}  // namespace seqkern::cuda::hopper::backward
