// The warp that fetches a block's keys and values.
#pragma once

#include "cuda/attention/hopper/forward/dispatcher.cuh"
#include "cuda/attention/hopper/forward/tile_gaps.cuh"
#include "cuda/attention/hopper/sources.cuh"
#include "cuda/attention/key_gaps.h"

namespace seqkern::cuda::hopper::forward {

template <class Config>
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
    const int last_whole = last_tile_without_gaps(work, kv_head);
    for (int tiles = work.steps, key = work.first_key; tiles > 0; --tiles, key += Config::kKeys) {
      source.seek(key);
      const bool has_gaps = (key < work.first_shift || key > last_whole) && find_gaps(work, kv_head, key);
      // The band hides a score whatever it is, but -inf in a mask does not hide a NaN.
      load(storage_.keys, storage_.key_ring, parameters_.k, source, Config::kMayMask && has_gaps);
      if (tiles == 1) before_last_values();
      load(storage_.values, storage_.value_ring, parameters_.v, source, has_gaps);
      position_.advance();
    }
  }

  __device__ __forceinline__ Gaps gaps_of(const Work& work, int kv_head) const {
    const Gaps gaps = key_gaps(parameters_.problem, work.keys.batch, kv_head, work.first_shift);
    return {gaps.first_present, Config::kMayMask ? gaps.bits : nullptr, gaps.first_word};
  }

  // By its first key, and apart from the gap before the band.
  __device__ __forceinline__ int last_tile_without_gaps(const Work& work, int kv_head) const {
    const Gaps gaps = gaps_of(work, kv_head);
    const int end = min(work.first_key + work.steps * Config::kKeys, work.key_count);
    if (gaps.bits && gaps_.has_bit_near(gaps.bits + gaps.first_word, work.first_key, end)) return INT_MIN;
    return work.key_count < parameters_.problem.k_len ? work.key_count - Config::kKeys : INT_MAX;
  }

  __device__ __forceinline__ bool find_gaps(const Work& work, int kv_head, int first_key) {
    const Gaps gaps = gaps_of(work, kv_head);
    return gaps_.find([&](int row) {
      const int key = first_key + row;
      return key < parameters_.problem.k_len && !gaps.spare(key, key < work.key_count);
    });
  }

  template <class Tile, class Source>
  __device__ __forceinline__ void load(Tile* tiles, ptx::RingBarriers<Config::kStages>& ring,
                                       const ptx::TensorMap& map, const Source& source, bool has_gaps) {
    ptx::Mbarrier& full = ring.wait_empty(position_);
    const auto start = [&](ptx::Mbarrier& arrival) { source.start(tiles[position_.stage], map, arrival); };
    if (has_gaps) {
      gaps_.load(tiles[position_.stage], start);
      if (ptx::elect_one()) full.arrive();
    } else {
      start(full);
    }
  }

  const Parameters& parameters_;
  Storage<Config>& storage_;
  uint32_t group_size_ = parameters_.problem.group_size();
  ptx::RingPosition<Config::kStages> position_;
  TileGaps<Config> gaps_;
};

}  // namespace seqkern::cuda::hopper::forward
