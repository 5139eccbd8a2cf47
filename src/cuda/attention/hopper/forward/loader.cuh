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
  __device__ __forceinline__ void lead() {
    Dispatcher<Config> dispatcher(parameters_, storage_);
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

  // Beside a warp that dispatches.
  __device__ __forceinline__ void follow() {
    ptx::RingPosition<Config::kQueryStages> query_position;
    for (Work work; (work = storage_.copy_work(query_position)).steps > 0;) load_tiles(work, [] {});
  }

 private:
  using KeyTile = typename Storage<Config>::KeyTile;

  template <class Hook>
  __device__ __forceinline__ void load_tiles(Work work, Hook before_last_values) {
    const AttentionProblem& problem = parameters_.problem;
    ptx::BoxOrigin origin{work.item, static_cast<int>(work.head / group_size_), work.first_key, 0};
    for (int tiles = work.key_tiles<Config>(); tiles > 0; --tiles, origin.token += Config::kKeys) {
      load(storage_.keys, storage_.key_ring, parameters_.k, origin, work.first_key_of_band());
      if (tiles == 1) before_last_values();
      if (!Config::kLongformer && work.key_count < problem.k_len &&
          origin.token + Config::kKeys > work.key_count) {
        load_ragged_values(origin, work.key_count - origin.token);
      } else {
        load(storage_.values, storage_.value_ring, parameters_.v, origin, work.first_key_of_band());
      }
      position_.advance();
    }
  }

  __device__ __forceinline__ void load(KeyTile* tiles, typename Storage<Config>::KeyRing& ring,
                                       const ptx::TensorMap& map, ptx::BoxOrigin origin,
                                       int first_key_of_band) {
    constexpr int kBoxKeys = Config::kLongformer ? kPieceKeys : Config::kKeys;
    const int gathered =
        Config::kLongformer ? min(max(first_key_of_band - origin.token, 0), Config::kKeys) : 0;
    ptx::Mbarrier& full = ring.wait_empty(position_);
    if (!ptx::elect_one()) return;
    full.arrive_expecting((Config::kKeys - gathered) * (KeyTile::kBytes / Config::kKeys));
#pragma unroll
    for (int row = 0; row < Config::kKeys; row += kBoxKeys, origin.token += kBoxKeys) {
      if (row >= gathered) tiles[position_.stage].load(map, origin, full, row);
    }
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
    const int first_byte = max(valid_rows, 0) * ptx::kSwizzleBytes + threadIdx.x % kWarpSize * sizeof(uint4);
#pragma unroll 1
    for (int byte = first_byte; byte < KeyTile::kPanelBytes; byte += kWarpSize * sizeof(uint4)) {
      for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
        *reinterpret_cast<uint4*>(tile.bytes + panel * KeyTile::kPanelBytes + byte) = {};
      }
    }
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
