// Counters in global memory that say how many blocks have added to a sum. With them blocks can add in a fixed
// order, or wait for a sum to be complete.
#pragma once

#include <cuda/atomic>

#include "cuda/launch.cuh"
#include "cuda/ptx/barriers.cuh"

namespace seqkern::cuda::hopper::backward {

using TurnCounter = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

// A whole warp calls each of these. The fences order the copy engine's additions too.
__device__ __forceinline__ void wait_for_turn(int& counter, int turn) {
  while (__any_sync(kAllLanes, TurnCounter(counter).load(::cuda::memory_order_acquire) != turn)) {
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void end_turn(int& counter, int turn) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  if (ptx::elect_one()) TurnCounter(counter).store(turn + 1, ::cuda::memory_order_release);
}

// These two only order additions. The copy engine reports those once they have reached L2, and nobody reads
// their sums meanwhile. So they do without fences, which would slow the backward by a tenth.
__device__ __forceinline__ int present_turn(int& counter) {
  return TurnCounter(counter).load(::cuda::memory_order_relaxed);
}

__device__ __forceinline__ void start_turn(int& counter, int turn) {
  if (ptx::elect_one()) TurnCounter(counter).store(turn, ::cuda::memory_order_relaxed);
}

__device__ __forceinline__ void count_up(int& counter, int count) {
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  if (ptx::elect_one()) TurnCounter(counter).fetch_add(count, ::cuda::memory_order_release);
}

// It sleeps, as the wait is long and other warps have work to do.
__device__ __forceinline__ void wait_for_count(int& counter, int count) {
  constexpr unsigned kNanoseconds = 400;
  while (__any_sync(kAllLanes, TurnCounter(counter).load(::cuda::memory_order_acquire) != count))
    __nanosleep(kNanoseconds);
}

}  // namespace seqkern::cuda::hopper::backward
