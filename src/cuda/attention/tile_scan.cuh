// Steps over the tiles that a mask hides. Each lane of a warp looks at one, so a look serves many steps.
#pragma once

#include "cuda/attention/mask_tiles.h"
#include "cuda/lanes.cuh"

namespace seqkern::cuda {

class TileScan {
 public:
  // The first shown tile from `column` on, or `end`. kind_of(column) gives a TileKind. Unless the scan is new
  // or restarted, `column` is one step after the last result.
  template <class KindOf>
  __device__ __forceinline__ int next(int column, int step, int end, KindOf kind_of) {
#pragma unroll 1
    while (shown_ == 0) {
      column += known_ * step;
      if (column >= end) return end;
      const int own = column + thread_in_branch() % kWarpSize * step;
      const TileKind kind = own < end ? kind_of(own) : kHiddenTile;
      shown_ = __ballot_sync(kAllLanes, shows_any(kind));
      whole_ = __ballot_sync(kAllLanes, kind == kWholeTile);
      known_ = kWarpSize;
    }
    const int skipped = __ffs(shown_) - 1;
    found_whole_ = (whole_ >> skipped & 1) != 0;
    shown_ = shown_ >> skipped >> 1;
    whole_ = whole_ >> skipped >> 1;
    known_ -= skipped + 1;
    return column + skipped * step;
  }

  __device__ __forceinline__ void restart() { shown_ = known_ = 0; }

  // Whether the last result is a whole tile.
  __device__ __forceinline__ bool found_whole() const { return found_whole_; }

 private:
  uint32_t shown_ = 0;  // A bit for each of the next tiles that are known.
  uint32_t whole_ = 0;
  int known_ = 0;
  bool found_whole_ = false;
};

}  // namespace seqkern::cuda
