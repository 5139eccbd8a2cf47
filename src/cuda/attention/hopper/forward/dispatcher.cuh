// Takes a block's next work, and hands it to the other warps with its queries.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class Dispatcher {
 public:
  // Whether the next queries can be loaded while the present ones are in use.
  static constexpr bool kHasRoomForNext = Config::kQueriesInRegisters || Config::kQueryStages > 1;

  __device__ __forceinline__ Dispatcher(const Parameters& parameters, Storage<Config>& storage, int blocks)
      : parameters_(parameters), storage_(storage), blocks_(blocks) {}

  // As a warp of its own. Longformer's works are short and slow to look up, which would hold up the loader.
  __device__ __forceinline__ void run() {
    Work work = first();
    publish(work);
    while (work.steps > 0) {
      if (Config::kQueryStages > 1) storage_.query_ring.wait_empty(position_);  // One work ahead is enough.
      work = next();
      publish(work);
    }
  }

  __device__ __forceinline__ Work first() const { return work_of<Config>(parameters_, ticket_); }

  __device__ __forceinline__ Work next() {
    unsigned* taken = parameters_.schedule.taken;
    if (taken && threadIdx.x % kWarpSize == 0) ticket_ = atomicAdd(taken, 1);
    ticket_ = __shfl_sync(kAllLanes, ticket_, 0) + blocks_;
    return work_of<Config>(parameters_, ticket_);
  }

  __device__ __forceinline__ void publish(const Work& work) {
    ptx::Mbarrier& full = storage_.query_ring.wait_empty(position_);
    if constexpr (Config::kLongformer) {
      storage_.padding_rows[position_.stage][threadIdx.x % kWarpSize] =
          bits_of_rows<Config>(parameters_.tokens.padding(work.item), work);
      __syncwarp();
    }
    if (ptx::elect_one()) {
      auto& tile = storage_.queries[position_.stage];
      storage_.works[position_.stage] = work;
      full.arrive_expecting(work.steps > 0 ? tile.kBytes : 0);
      if (work.steps > 0) tile.load(parameters_.q, {work.item, work.head, work.first_query, 0}, full);
    }
    position_.advance();
  }

 private:
  const Parameters& parameters_;
  Storage<Config>& storage_;
  int blocks_;
  int ticket_ = blockIdx.x;
  ptx::RingPosition<Config::kQueryStages> position_;
};

}  // namespace seqkern::cuda::hopper::forward
