// A ring of buffers in shared memory, which one warp fills and others read.
#pragma once

#include <cstdint>

#include "cuda/ptx/barriers.cuh"

namespace seqkern::cuda::ptx {

// Counts the buffers that a warp has gone through. Each side keeps its own.
template <int kStages>
struct RingPosition {
  int stage = 0;
  uint32_t lap = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }

  __device__ __forceinline__ RingPosition next() const {
    RingPosition after = *this;
    after.advance();
    return after;
  }
};

// Who reports that a warp has read a buffer. One lane after a __syncwarp is enough and is cheapest, but
// compute-sanitizer cannot follow that for buffers that are read with plain loads, and reports a race.
enum class Release { kByWarp, kByLane };

template <int kStages, Release kRelease = Release::kByWarp>
struct RingBarriers {
  Mbarrier full[kStages];
  Mbarrier empty[kStages];

  __device__ __forceinline__ void init(int reading_warps, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(kRelease == Release::kByLane ? 32 * reading_warps : reading_warps);
    }
  }

  // Returns the barrier on which to announce the new contents.
  __device__ __forceinline__ Mbarrier& wait_empty(RingPosition<kStages> at) {
    empty[at.stage].wait(at.lap ^ 1);
    return full[at.stage];
  }

  __device__ __forceinline__ void wait_full(RingPosition<kStages> at) { full[at.stage].wait(at.lap); }

  // A whole warp calls this.
  __device__ __forceinline__ void release(RingPosition<kStages> at) {
    __syncwarp();
    if (kRelease == Release::kByLane || threadIdx.x % 32 == 0) empty[at.stage].arrive();
  }
};

}  // namespace seqkern::cuda::ptx
