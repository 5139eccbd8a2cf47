// The warp that fetches a block's keys and values.
#pragma once

#include "cuda/attention/hopper/forward/dispatcher.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Parameters& parameters, Storage<Config>& storage)
      : parameters_(parameters), storage_(storage) {}

  // Dispatches the work too. The later a block chooses, the better the balance, and before the last values it
  // would only be waiting for a buffer.
  __device__ __forceinline__ void run() {
    Dispatcher<Config> dispatcher(parameters_, storage_, gridDim.x);
    Work next = dispatcher.first();
    dispatcher.publish(next);
    while (next.steps > 0) {
      load_tiles(next, [&] {
        next = dispatcher.next();
        if (dispatcher.kHasRoomForNext) dispatcher.publish(next);
      });
      if (!dispatcher.kHasRoomForNext) dispatcher.publish(next);
    }
  }

 private:
  using KeyTile = typename Storage<Config>::KeyTile;

  template <class Hook>
  __device__ __forceinline__ void load_tiles(Work work, Hook before_last_values) {
    const AttentionProblem& problem = parameters_.problem;
    ptx::BoxOrigin origin{work.item, static_cast<int>(work.head / group_size_), work.first_key, 0};
    for (int tiles = work.steps; tiles > 0; --tiles, origin.token += Config::kKeys) {
      load(storage_.keys, storage_.key_ring, parameters_.k, origin);
      if (tiles == 1) before_last_values();
      if (work.key_count < problem.k_len && origin.token + Config::kKeys > work.key_count) {
        load_ragged_values(origin, work.key_count - origin.token);
      } else {
        load(storage_.values, storage_.value_ring, parameters_.v, origin);
      }
      position_.advance();
    }
  }

  __device__ __forceinline__ void load(KeyTile* tiles, ptx::RingBarriers<Config::kStages>& ring,
                                       const ptx::TensorMap& map, ptx::BoxOrigin origin) {
    ptx::Mbarrier& full = ring.wait_empty(position_);
    if (!ptx::elect_one()) return;
    full.arrive_expecting(KeyTile::kBytes);
    tiles[position_.stage].load(map, origin, full);
  }

  // Rows past an item's length may hold NaN, which a weight of zero would not remove.
  __device__ __forceinline__ void load_ragged_values(ptx::BoxOrigin origin, int valid_rows) {
    ptx::Mbarrier& full = storage_.value_ring.wait_empty(position_);
    KeyTile& tile = storage_.values[position_.stage];
    if (ptx::elect_one()) {
      storage_.ragged_values.arrive_expecting(KeyTile::kBytes);
      tile.load(parameters_.v, origin, storage_.ragged_values);
    }
    storage_.ragged_values.wait(ragged_parity_);
    ragged_parity_ ^= 1;
    clear_rows(tile, max(valid_rows, 0), Config::kKeys);
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
  }

  const Parameters& parameters_;
  Storage<Config>& storage_;
  uint32_t group_size_ = parameters_.problem.group_size();
  ptx::RingPosition<Config::kStages> position_;
  uint32_t ragged_parity_ = 0;
};

}  // namespace seqkern::cuda::hopper::forward
