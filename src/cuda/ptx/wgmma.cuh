// Hopper's asynchronous matrix product, issued by a warpgroup: D (64 x N) += A (64 x 16) B (16 x N).
//
// Thread t holds, of D, the rows 16 * (t / 32) + t % 32 / 4 and 8 below it. Its register 4 * j + 2 * r + c is
// in the r-th of those rows and in column 8 * j + 2 * (t % 4) + c. An A in registers has the same layout with
// pairs packed, so that registers 8 * k to 8 * k + 7 of one product become the k-th A of the next.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/half.h"

namespace seqkern::cuda::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaDepth = 16;

// The shuffle tells the compiler that the result is the same in all lanes.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(0xffffffff, static_cast<int>(threadIdx.x / kWarpgroupThreads), 0);
}

// Every thread of a warpgroup calls one of these, at the top of its role's branch.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Which index of an operand runs along the rows of shared memory: the one summed over, or the other.
enum class Major : uint8_t { kK, kMN };

// An operand in shared memory, with the 128-byte swizzle. SwizzledTile makes them.
template <Major kMajor>
struct SharedOperand {
  uint32_t address_and_panel_stride;  // In the low and the high half, both in units of 16 bytes.

  // Its first panel, and then that of another operand, which lies after it in memory.
  __device__ __forceinline__ SharedOperand followed_by(SharedOperand next) const {
    const uint32_t address = address_and_panel_stride & 0xFFFF;
    return {address + ((next.address_and_panel_stride - address) << 16)};
  }

  __device__ __forceinline__ uint64_t descriptor() const {
    constexpr uint64_t kEightRows = 1024 / 16;
    constexpr uint64_t kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | address_and_panel_stride;
  }
};

// Before the first product, and after any other instruction has touched its registers.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a neighbouring fence or wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (uint32_t& value : registers) asm volatile("" : "+r"(value)::"memory");
}

// Assembly wants every register spelled out. SEQKERN_D<N>(F) applies F to the N / 2 registers of D, by fours.
// clang-format off
#define SEQKERN_D32(F)  F(0, 1, 2, 3, "") F(4, 5, 6, 7, ",") F(8, 9, 10, 11, ",") F(12, 13, 14, 15, ",")
#define SEQKERN_D64(F)  SEQKERN_D32(F)  F(16, 17, 18, 19, ",") F(20, 21, 22, 23, ",") \
                                        F(24, 25, 26, 27, ",") F(28, 29, 30, 31, ",")
#define SEQKERN_D72(F)  SEQKERN_D64(F)  F(32, 33, 34, 35, ",")
#define SEQKERN_D96(F)  SEQKERN_D72(F)  F(36, 37, 38, 39, ",") F(40, 41, 42, 43, ",") F(44, 45, 46, 47, ",")
#define SEQKERN_D128(F) SEQKERN_D96(F)  F(48, 49, 50, 51, ",") F(52, 53, 54, 55, ",") \
                                        F(56, 57, 58, 59, ",") F(60, 61, 62, 63, ",")
#define SEQKERN_D160(F) SEQKERN_D128(F) F(64, 65, 66, 67, ",") F(68, 69, 70, 71, ",") \
                                        F(72, 73, 74, 75, ",") F(76, 77, 78, 79, ",")
#define SEQKERN_D192(F) SEQKERN_D160(F) F(80, 81, 82, 83, ",") F(84, 85, 86, 87, ",") \
                                        F(88, 89, 90, 91, ",") F(92, 93, 94, 95, ",")
#define SEQKERN_D224(F) SEQKERN_D192(F) F(96, 97, 98, 99, ",") F(100, 101, 102, 103, ",") \
                                        F(104, 105, 106, 107, ",") F(108, 109, 110, 111, ",")
#define SEQKERN_D256(F) SEQKERN_D224(F) F(112, 113, 114, 115, ",") F(116, 117, 118, 119, ",") \
                                        F(120, 121, 122, 123, ",") F(124, 125, 126, 127, ",")

#define SEQKERN_NAMES(i, j, k, l, comma) comma "%" #i ",%" #j ",%" #k ",%" #l
#define SEQKERN_BINDINGS(i, j, k, l, comma) "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l]),

// `unused` is an output only to follow the last comma of the bindings. Operand `flag` says whether to accumulate.
#define SEQKERN_WGMMA_OF(type, N, flag, operands, ...)                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32."  \
               type "." type " {" SEQKERN_D##N(SEQKERN_NAMES) "}, " operands "; }"                              \
               : SEQKERN_D##N(SEQKERN_BINDINGS) "=r"(unused) : "r"(int{accumulate}), __VA_ARGS__)
#define SEQKERN_WGMMA(...)                                                                                      \
  [[maybe_unused]] int unused;                                                                                  \
  static_assert(std::is_same_v<T, BFloat16> || std::is_same_v<T, Float16>);                                     \
  if constexpr (std::is_same_v<T, BFloat16>) { SEQKERN_WGMMA_OF("bf16", __VA_ARGS__); }                         \
  else { SEQKERN_WGMMA_OF("f16", __VA_ARGS__); }

// Defines wgmma<T>(d, a, b, accumulate) for one N, with A in shared memory and with A in four registers. The other
// arguments are the numbers of the inputs, which start at N / 2 + 1.
#define SEQKERN_DEFINE_WGMMA(N, flag, i, j, k, l, m, n)                                                         \
  template <class T, Major kA, Major kB>                                                                        \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], SharedOperand<kA> a, SharedOperand<kB> b,            \
                                        bool accumulate) {                                                      \
    SEQKERN_WGMMA(N, flag, "%" #i ", %" #j ", p, 1, 1, %" #k ", %" #l, "l"(a.descriptor()),                     \
                  "l"(b.descriptor()), "n"(int{kA == Major::kMN}), "n"(int{kB == Major::kMN}))                  \
  }                                                                                                             \
  template <class T, Major kB>                                                                                  \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t* a, SharedOperand<kB> b,              \
                                        bool accumulate) {                                                      \
    SEQKERN_WGMMA(N, flag, "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m ", p, 1, 1, %" #n, "r"(a[0]),           \
                  "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int{kB == Major::kMN}))             \
  }

SEQKERN_DEFINE_WGMMA(32, 17, 18, 19, 20, 21, 22, 23)
SEQKERN_DEFINE_WGMMA(64, 33, 34, 35, 36, 37, 38, 39)
SEQKERN_DEFINE_WGMMA(72, 37, 38, 39, 40, 41, 42, 43)
SEQKERN_DEFINE_WGMMA(96, 49, 50, 51, 52, 53, 54, 55)
SEQKERN_DEFINE_WGMMA(128, 65, 66, 67, 68, 69, 70, 71)
SEQKERN_DEFINE_WGMMA(192, 97, 98, 99, 100, 101, 102, 103)
SEQKERN_DEFINE_WGMMA(256, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace seqkern::cuda::ptx
