// Takes a block's next work, and hands it to the other warps with its queries.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class Dispatcher {
 public:
  using Parameters = typename Config::Parameters;
  using Work = typename Config::Work;

  // Whether the next queries can be loaded while the present ones are in use.
  static constexpr bool kHasRoomForNext = Config::kQueriesInRegisters || Config::kQueryStages > 1;

  __device__ __forceinline__ Dispatcher(const Parameters& parameters, Storage<Config>& storage)
      : parameters_(parameters), storage_(storage) {}

  // As a warp of its own, for works that are short and slow to look up, which would hold up the loader.
  __device__ __forceinline__ void run() {
    Work work = present();
    publish(work);
    while (work.steps > 0) {
      // The later a block chooses, the better the balance.
      if (Config::kQueryStages > 1 && !(parameters_.looks_ahead && work.steps <= kShortSteps))
        storage_.query_ring.wait_empty(position_);
      work = next();
      publish(work);
    }
  }

  __device__ __forceinline__ Work present() const {
    const cuda::Work place = parameters_.schedule.template work<Config::Walk::kMayPack>(ticket_);
    if (!place.exists()) return {};
    return Config::Walk::work_of(parameters_, QueryTile<Config>(parameters_, place));
  }

  __device__ __forceinline__ Work next() {
    unsigned* taken = parameters_.taken;
    if (taken && threadIdx.x % kWarpSize == 0) ticket_ = atomicAdd(taken, 1);
    ticket_ = __shfl_sync(kAllLanes, ticket_, 0) + blocks_;
    return present();
  }

  __device__ __forceinline__ void publish(const Work& work) {
    ptx::Mbarrier& full = storage_.query_ring.wait_empty(position_);
    storage_.walk.publish(parameters_, work, position_.stage);
    if (ptx::elect_one()) {
      auto& tile = storage_.queries[position_.stage];
      storage_.works[position_.stage] = work;
      full.arrive_expecting(work.steps > 0 ? tile.kBytes : 0);
      if (work.steps > 0)
        tile.load(parameters_.q, {work.queries.batch, work.head, work.first_query + work.queries.shift, 0},
                  full);
    }
    position_.advance();
  }

 private:
  const Parameters& parameters_;
  Storage<Config>& storage_;
  int blocks_ = Config::Walk::working_blocks(parameters_);
  int ticket_ = blockIdx.x;
  ptx::RingPosition<Config::kQueryStages> position_;
};

}  // namespace seqkern::cuda::hopper::forward
