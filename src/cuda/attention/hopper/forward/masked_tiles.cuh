// The tiles of a work's band, and what a mask does to each. A whole warp looks at 32 of them at a time.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"

namespace seqkern::cuda::hopper::forward {

struct MaskedWork : Work {
  int tiles;        // Of the band. A mask leaves fewer steps.
  int first_place;  // The tile at which its walk starts, to go round from there.
  int first_position;
  int first_gap_word;  // Of its spoiled keys, or negative if it has none.
};

template <class Config>
class MaskedTiles {
 public:
  __device__ __forceinline__ MaskedTiles(const Parameters& parameters, const MaskedWork& work)
      : tiles_(parameters.additions.tiles), work_(work) {}

  __device__ __forceinline__ int count_shown() const {
    int count = 0;
#pragma unroll 2
    for (int first = 0; first < work_.tiles; first += kWarpSize) count += kinds_from(first).shows_any();
    return __reduce_add_sync(kAllLanes, count);
  }

  // The next tile whose kinds are wanted(kinds).
  template <class Wanted>
  __device__ __forceinline__ StepNote next(Wanted wanted) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    // A reduction, as counting bits would queue behind the exponentials.
    uint32_t first_lane;
    while ((first_lane = __reduce_min_sync(kAllLanes, own_.bits != 0 ? lane : kWarpSize)) == kWarpSize) {
      first_ += kWarpSize;
      if (first_ >= work_.tiles) return {-1};
      own_ = kinds_from(first_);
      if (!wanted(own_)) own_ = {};
    }
    const uint32_t bits = __reduce_or_sync(kAllLanes, lane == first_lane ? own_.bits : 0);
    if (lane == first_lane) own_ = {};
    return {place_of(first_ + first_lane), {bits}};
  }

 private:
  __device__ __forceinline__ int place_of(int turn) const {
    const int place = work_.first_place + turn;
    return place < work_.tiles ? place : place - work_.tiles;
  }

  __device__ __forceinline__ StepKinds kinds_from(int first) const {
    const int own = first + threadIdx.x % kWarpSize;
    if (own >= work_.tiles) return {0};
    if (!Config::kMayMask || !tiles_) return {StepKinds::kAllWhole};
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 2 * Config::kGroups; ++i) {
      const int key = work_.first_key + place_of(own) * Config::kKeys + i % 2 * Config::kKeys / 2;
      bits |= tiles_.at(work_.item, work_.head, work_.first_query + i / 2 * kGroupRows, key) << 2 * i;
    }
    return {bits};
  }

  const MaskTiles& tiles_;
  const MaskedWork& work_;
  int first_ = -kWarpSize;
  StepKinds own_ = {};  // None once the lane's tile has had its turn.
};

}  // namespace seqkern::cuda::hopper::forward
