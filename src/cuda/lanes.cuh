// Reductions over neighbouring lanes of a warp. All of the warp's lanes call them, and all get their group's
// result.
#pragma once

#include "cuda/launch.cuh"

namespace seqkern::cuda {

// `lanes` is a power of two.
template <class T>
__device__ __forceinline__ T sum_over_lanes(T value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Ignores NaN.
__device__ __forceinline__ float maximum_over_lanes(float value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace seqkern::cuda
