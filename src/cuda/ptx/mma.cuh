// Asynchronous copies, matrix loads and a warp's matrix products, as of Ampere.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/half.h"

namespace seqkern::cuda::ptx {

// Copies 4, 8 or 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros. What is read
// only once is the first to leave L2.
template <int kBytes, bool kOnce = false>
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool wanted) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
#define SEQKERN_COPY(copy, policy)                                                                      \
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async." copy ";}" ::"r"(to), "l"(global), \
               "r"(uint32_t{wanted}), "l"(policy)                                                       \
               : "memory")
  if constexpr (kBytes == 4) {
    SEQKERN_COPY("ca.shared.global [%0], [%1], 4, skip", 0L);
  } else if constexpr (kBytes == 8) {
    SEQKERN_COPY("ca.shared.global [%0], [%1], 8, skip", 0L);
  } else if constexpr (kOnce) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    SEQKERN_COPY("cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3", policy);
  } else {
    SEQKERN_COPY("cg.shared.global.L2::128B [%0], [%1], 16, skip", 0L);
  }
#undef SEQKERN_COPY
}

// Makes a group of this thread's copies since the last one.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest groups of this thread's copies.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Writes 16 bytes of zeros, and takes no branch.
__device__ __forceinline__ void clear_piece(void* shared, bool wanted) {
  asm volatile("{.reg .pred run; setp.ne.u32 run, %1, 0; @run st.shared.v4.b32 [%0], {0, 0, 0, 0};}" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
               "r"(uint32_t{wanted})
               : "memory");
}

// An atomic addition that takes no branch.
__device__ __forceinline__ void add_to_global(float* global, float value, bool wanted) {
  asm volatile("{.reg .pred run; setp.ne.u32 run, %2, 0; @run red.global.add.f32 [%0], %1;}" ::"l"(global),
               "f"(value), "r"(uint32_t{wanted}));
}

// Four matrices of 8 rows of 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t* to, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t* to, const void* row) {
  load_matrices(to, static_cast<uint32_t>(__cvta_generic_to_shared(row)));
}

__device__ __forceinline__ void load_transposed_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

#define SEQKERN_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8). For float this is TF32, which keeps 11 bits.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Float16>) {
    SEQKERN_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    SEQKERN_MMA("m16n8k16", "bf16");
  } else {
    SEQKERN_MMA("m16n8k8", "tf32");
  }
}

#undef SEQKERN_MMA

}  // namespace seqkern::cuda::ptx
