#pragma once

#include <cstdint>

#include "cuda/launch.cuh"

namespace seqkern::cuda {

// Lane i of four neighbours receives word i of each.
__device__ __forceinline__ uint4 transpose_among_four(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      uint32_t& high = words[low + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? words[low] : high, distance);
      words[low] = is_upper ? received : words[low];
      high = is_upper ? high : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace seqkern::cuda
