// The warp that fetches a block's keys and values.
#pragma once

#include "cuda/attention/hopper/forward/dispatcher.cuh"
#include "cuda/attention/hopper/forward/tile_gaps.cuh"
#include "cuda/attention/hopper/sources.cuh"

namespace seqkern::cuda::hopper::forward {

// Two warps may share the work, where one could not start the copies quickly enough.
enum class Loads : uint8_t { kBoth, kKeys, kValues };

template <class Config, Loads kLoads = Loads::kBoth>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Parameters& parameters, Storage<Config>& storage)
      : parameters_(parameters), storage_(storage), gaps_(storage) {}

  // Dispatches the work too. The later a block chooses, the better the balance, and before the last values it
  // would only be waiting for a buffer.
  __device__ __forceinline__ void run() {
    Dispatcher<Config> dispatcher(parameters_, storage_);
    Work next = dispatcher.present();
    dispatcher.publish(next);
    while (next.steps > 0) {
      load_tiles(
          next, [](const Work& work, int kv_head) { return InOrderSource(work.keys.batch, kv_head); },
          [&] {
            next = dispatcher.next();
            if (dispatcher.kHasRoomForNext) dispatcher.publish(next);
          });
      if (!dispatcher.kHasRoomForNext) dispatcher.publish(next);
    }
  }

  // Where another warp dispatches. source_of(work, key head) gives one of hopper/sources.cuh.
  template <class SourceOf>
  __device__ __forceinline__ void follow(SourceOf source_of) {
    ptx::RingPosition<Config::kQueryStages> position;
    for (Work work; (work = storage_.copy_work(position)).steps > 0;) load_tiles(work, source_of, [] {});
  }

 private:
  template <class SourceOf, class Hook>
  __device__ __forceinline__ void load_tiles(Work work, SourceOf source_of, Hook before_last_values) {
    const auto kv_head = static_cast<int>(work.head / group_size_);
    auto source = source_of(work, kv_head);
    for (int tiles = work.steps, key = work.first_key; tiles > 0; --tiles, key += Config::kKeys) {
      source.seek(key);
      const bool has_gaps = kLoads != Loads::kKeys && gaps_.find_among(parameters_.problem, work, key);
      // The band hides a score whatever it is.
      if constexpr (kLoads != Loads::kValues)
        source.start(storage_.keys[position_.stage], parameters_.k, storage_.key_ring.wait_empty(position_));
      if (tiles == 1) before_last_values();
      if constexpr (kLoads != Loads::kKeys) {
        gaps_.fetch(storage_.values[position_.stage], parameters_.v, source,
                    storage_.value_ring.wait_empty(position_), has_gaps);
      }
      position_.advance();
    }
  }

  const Parameters& parameters_;
  Storage<Config>& storage_;
  uint32_t group_size_ = parameters_.problem.group_size();
  ptx::RingPosition<Config::kStages> position_;
  TileGaps<Config> gaps_;
};

}  // namespace seqkern::cuda::hopper::forward
