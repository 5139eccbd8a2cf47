// Which keys a warp reads, and where they lie.
#pragma once

#include <cstdint>

#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/tile_scan.cuh"
#include "cuda/attention/warp_decode/shape.cuh"

namespace seqkern::cuda::warp_decode {

// Lane i has the place of key `first` + i.
struct Step {
  bool exists;
  int first;
  uint32_t present;  // A bit for each key that is to be read.
  uint32_t origin;
  uint32_t token;

  template <int kElementBytes>
  __device__ __forceinline__ const char* address(const ConstHeadsView& view, int head) const {
    return static_cast<const char*>(view.data) + view.offset(origin, head, token) * kElementBytes;
  }
};

// It reads the table and the mask a step ahead, so that no load of a key waits for them.
template <int kKeys>
class Walk {
 public:
  // The warp is number `turn` of `turns`.
  __device__ __forceinline__ Walk(const mma::ForwardParameters& parameters, const Span& sequence, Range keys,
                                  int turn, int turns)
      : mask_(parameters.problem.mask),
        table_(parameters.pages),
        index_(sequence.index),
        origin_(sequence.k_origin),
        end_(keys.empty() ? 0 : static_cast<int>(keys.end)),
        stride_(turns * kKeys) {
    look_up(static_cast<int>(keys.empty() ? 0 : keys.begin) + turn * kKeys);
  }

  __device__ __forceinline__ Step take() {
    const bool exists = !is_paged() | table_.is_in_pool(place_.page);
    has_missed_ |= shown_ != 0 & !exists;
    return {first_ < end_, first_, __ballot_sync(kAllLanes, shown_ != 0 & exists),
            static_cast<uint32_t>(place_.page), static_cast<uint32_t>(place_.token)};
  }

  __device__ __forceinline__ void advance() { look_up(first_ + stride_); }

  // Whether a key that some row may see was in a page outside the pool.
  __device__ __forceinline__ bool has_missed() const { return __any_sync(kAllLanes, has_missed_); }

 private:
  __device__ __forceinline__ bool is_paged() const { return table_.entries != nullptr; }

  __device__ __forceinline__ const uint8_t* mask_at(int key) const {
    return static_cast<const uint8_t*>(mask_.data) + mask_.offset(index_, 0, 0, key);
  }

  __device__ __forceinline__ void look_up(int first) {
    if (mask_ && first < end_)
      first = scan_.next(first, stride_, end_, [&](int own) { return kind_of(own); });
    first_ = first;
    const int key = first + lane_index();
    const bool is_inside = lane_index() < kKeys && key < end_;
    shown_ = is_inside && mask_ ? *mask_at(key) : is_inside;
    place_ = is_paged() ? table_.place(index_, key, is_inside) : PageTable::Place{origin_, key};
  }

  __device__ __forceinline__ TileKind kind_of(int first) const {
    const uint8_t* own = mask_at(first);
    uint32_t any = 0;
    if (mask_.channel_stride == 1 && first + kKeys <= end_ && reinterpret_cast<uintptr_t>(own) % 16 == 0) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const uint4 words = *reinterpret_cast<const uint4*>(own + key);
        any |= words.x | words.y | words.z | words.w;
      }
    } else {
#pragma unroll 8
      for (int key = 0; key < kKeys; ++key) any |= first + key < end_ ? own[key * mask_.channel_stride] : 0;
    }
    return any != 0 ? kMixedTile : kHiddenTile;
  }

  const ConstHeadsView& mask_;
  const PageTable& table_;
  int index_;
  int origin_;
  int end_;
  int stride_;
  TileScan scan_;
  int first_;
  uint32_t shown_;
  PageTable::Place place_;
  bool has_missed_ = false;
};

}  // namespace seqkern::cuda::warp_decode
