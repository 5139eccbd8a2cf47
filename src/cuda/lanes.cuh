// Reductions over neighbouring lanes of a warp. All its lanes call them, and each gets its group's result.
#pragma once

#include "cuda/launch.cuh"

namespace seqkern::cuda {

// The thread's number, as a value that the compiler cannot see through. Otherwise it would prepare the
// addresses of every option before the main loop, and spill the registers of calls that use none.
__device__ __forceinline__ unsigned thread_in_branch() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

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
