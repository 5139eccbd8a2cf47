// Hopper's means of making warps wait for each other and for the copy engine.
#pragma once

#include <cstdint>

namespace seqkern::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lives in shared memory. A phase ends when all its arrivals, and all the bytes they announced, are in.
class Mbarrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase of this parity. On a new barrier, parity 1 has ended already.
  __device__ __forceinline__ void wait(uint32_t parity) {
    [[maybe_unused]] const long long start = kTrapsOnDeadlock ? clock64() : 0;
    while (!has_ended(parity)) {
      if (kTrapsOnDeadlock && clock64() - start > kDeadlockCycles) __trap();
    }
  }

  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

 private:
#ifdef NDEBUG
  static constexpr bool kTrapsOnDeadlock = false;
#else
  static constexpr bool kTrapsOnDeadlock = true;
#endif
  static constexpr long long kDeadlockCycles = 4'000'000'000;

  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

// Between initialising barriers and the __syncthreads that publishes them.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Between a thread's writes to shared memory and the barrier after which TMA or wgmma reads them.
__device__ __forceinline__ void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Named barriers. `id` is 1 to 15, as __syncthreads has 0; `threads` counts all that wait or arrive.
__device__ __forceinline__ void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of a converged warp. Unlike a test of the index, it keeps operands in uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace seqkern::cuda::ptx
