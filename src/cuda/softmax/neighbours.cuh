// What the blocks of a row tell each other on Hopper. Code for other architectures is never launched in
// clusters or early, and does nothing here.
#pragma once

#include "cuda/ptx/barriers.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/softmax/plan.h"
#include "cuda/softmax/vectors.cuh"

namespace seqkern::cuda::softmax {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kOnHopper = true;
#else
inline constexpr bool kOnHopper = false;
#endif

// Counts the bytes that arrive from a cluster's blocks. The barrier of a cluster would do, but it also waits
// for the multiprocessor's writes to global memory.
__device__ __forceinline__ ptx::Mbarrier& inbox() {
  return *reinterpret_cast<ptx::Mbarrier*>(shared_memory());
}

// Every thread of a cluster calls this early.
__device__ __forceinline__ void open_inbox() {
  if constexpr (kOnHopper) {
    if (threadIdx.x == 0) {
      inbox().init(1);
      ptx::fence_barrier_init();
    }
    asm volatile("barrier.cluster.arrive.relaxed;");
  }
}

// Every thread of a general kernel calls this first.
__device__ __forceinline__ void announce_start(const Plan& plan) {
  if (plan.phase == Phase::kSummarise) ptx::let_next_kernel_start();
  if (plan.phase == Phase::kCluster) open_inbox();
}

// Every thread of a cluster calls this before any sends.
__device__ __forceinline__ void expect_from_cluster(int bytes) {
  if constexpr (kOnHopper) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x == 0) inbox().arrive_expecting(bytes);
  }
}

// Writes two numbers to the same place as `own` in another block.
template <class Real>
__device__ __forceinline__ void send_to_block(int block, const void* own, Real first, Real second) {
  if constexpr (kOnHopper) {
    const auto remote = [&](uint32_t address) {
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
      return address;
    };
    const uint32_t to = remote(ptx::shared_address(own));
    const uint32_t counter = remote(inbox().address());
#define SEQKERN_SEND(type, constraint)                                               \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2." type \
               " [%0], {%1, %2}, [%3];" ::"r"(to),                                   \
               constraint(first), constraint(second), "r"(counter)                   \
               : "memory")
    if constexpr (sizeof(Real) == 4) {
      SEQKERN_SEND("f32", "f");
    } else {
      SEQKERN_SEND("f64", "d");
    }
#undef SEQKERN_SEND
  }
}

__device__ __forceinline__ void await_cluster() {
  if constexpr (kOnHopper) inbox().wait(0);
}

}  // namespace seqkern::cuda::softmax
