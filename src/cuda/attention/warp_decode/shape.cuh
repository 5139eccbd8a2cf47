#pragma once

#include <cstdint>

#include "core/half.h"
#include "cuda/attention/warp_decode/tiling.h"
#include "cuda/tile/fragments.cuh"

namespace seqkern::cuda::warp_decode {

// T is the type of the products, which for keys of 8 bits is f16.
template <class ItsT, int kItsChannels, bool kItHasBytes>
struct Shape {
  using T = ItsT;
  static constexpr int kChannels = kItsChannels;
  static constexpr bool kHasBytes = kItHasBytes;
  static constexpr int kElementBytes = kHasBytes ? 1 : 2;
  static constexpr int kRowBytes = kChannels * kElementBytes;
  static constexpr int kKeys = step_keys(kRowBytes);
  static constexpr uint32_t kAllKeys = ~0U >> (32 - kKeys);
  static constexpr int kThreads = kWarpSize;  // That share a tile of keys.

  using Scores = Fragments<1, kKeys / 8>;
  using Result = Fragments<1, kChannels / 8>;
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// The first or the second of the rows that a lane has a part in.
__device__ __forceinline__ int warp_row(int row) { return lane_index() / 4 + 8 * row; }

}  // namespace seqkern::cuda::warp_decode
