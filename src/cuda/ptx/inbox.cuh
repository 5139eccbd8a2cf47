// How the blocks of a cluster write to each other's shared memory. Code for architectures before Hopper is
// never launched in clusters, and does nothing here.
#pragma once

#include <cstdint>

#include "cuda/ptx/barriers.cuh"

namespace seqkern::cuda::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kOnHopper = true;
#else
inline constexpr bool kOnHopper = false;
#endif

// Counts the bytes that arrive. The barrier of a cluster would do, but it also waits for the multiprocessor's
// writes to global memory. It lives in shared memory, at the same place in all blocks.
class Inbox {
 public:
  // Every thread of a cluster calls this early.
  __device__ __forceinline__ void open() {
    if constexpr (kOnHopper) {
      if (threadIdx.x == 0) {
        barrier_.init(1);
        fence_barrier_init();
      }
      asm volatile("barrier.cluster.arrive.relaxed;");
    }
  }

  // Every thread of a cluster calls this before it sends.
  __device__ __forceinline__ void expect(int bytes) {
    if constexpr (kOnHopper) {
      asm volatile("barrier.cluster.wait;" ::: "memory");
      if (threadIdx.x == 0) barrier_.arrive_expecting(bytes);
    }
  }

  // Writes 8 or 16 bytes to the same place as `own` in that block.
  template <class Value>
  __device__ __forceinline__ void send(int block, const void* own, Value value) const {
    if constexpr (kOnHopper) {
      const auto remote = [&](uint32_t address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
        return address;
      };
      const uint32_t to = remote(shared_address(own));
      const uint32_t counter = remote(barrier_.address());
      uint64_t words[2] = {};
      static_assert(sizeof value == 8 || sizeof value == 16);
      memcpy(words, &value, sizeof value);
#define SEQKERN_SEND(form)                                                                             \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." form ", [%1];" ::"r"(to), \
               "r"(counter), "l"(words[0]), "l"(words[1])                                              \
               : "memory")
      if constexpr (sizeof value == 8) {
        SEQKERN_SEND("b64 [%0], %2");
      } else {
        SEQKERN_SEND("v2.b64 [%0], {%2, %3}");
      }
#undef SEQKERN_SEND
    }
  }

  __device__ __forceinline__ void await() {
    if constexpr (kOnHopper) barrier_.wait(0);
  }

 private:
  Mbarrier barrier_;
};

}  // namespace seqkern::cuda::ptx
