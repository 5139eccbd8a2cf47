// One step of a warpgroup's product: 64 rows of x times a tile's columns of y, over 128 bytes of terms.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/matmul/hopper/parameters.h"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::matmul::hopper {

// Boxes one after the other. Those of 16-bit elements are square, so this describes them either way round.
template <int kLines>
using Boxes = ptx::SwizzledTile<uint16_t, kBoxLines, kLines>;

// A quarter of a step is what one instruction takes.
template <ptx::Major kMajor, int kLines>
__device__ __forceinline__ ptx::SharedOperand<kMajor> quarter_of(const Boxes<kLines>& boxes, int quarter) {
  if constexpr (kMajor == ptx::Major::kK) {
    return boxes.summing_columns(0, quarter * ptx::kWgmmaDepth);
  } else {
    return boxes.summing_rows(quarter * ptx::kWgmmaDepth);
  }
}

// clang-format off
#define SEQKERN_INTEGERS(i, j, k, l, comma) "+r"(d[i]), "+r"(d[j]), "+r"(d[k]), "+r"(d[l]),
#define SEQKERN_BYTE_WGMMA_OF(types, N, flag, left, right)                                                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32.s32." \
               types " {" SEQKERN_D##N(SEQKERN_NAMES) "}, %" #left ", %" #right ", p; }"                      \
               : SEQKERN_D##N(SEQKERN_INTEGERS) "=r"(unused)                                                  \
               : "r"(int{accumulate}), "l"(a.descriptor()), "l"(b.descriptor()))
#define SEQKERN_BYTE_WGMMA(types)                                                                             \
  if constexpr (kCount == 64) { SEQKERN_BYTE_WGMMA_OF(types, 128, 65, 66, 67); }                              \
  else { SEQKERN_BYTE_WGMMA_OF(types, 256, 129, 130, 131); }
// clang-format on

// The counterpart of ptx::wgmma for bytes, which it sums exactly.
template <class X, class Y, int kCount>
__device__ __forceinline__ void byte_wgmma(int32_t (&d)[kCount], ptx::SharedOperand<ptx::Major::kK> a,
                                           ptx::SharedOperand<ptx::Major::kK> b, bool accumulate) {
  [[maybe_unused]] int unused;
  if constexpr (std::is_unsigned_v<X>) {
    SEQKERN_BYTE_WGMMA("u8.s8")
  } else if constexpr (std::is_unsigned_v<Y>) {
    SEQKERN_BYTE_WGMMA("s8.u8")
  } else {
    SEQKERN_BYTE_WGMMA("s8.s8")
  }
}

#undef SEQKERN_BYTE_WGMMA
#undef SEQKERN_BYTE_WGMMA_OF
#undef SEQKERN_INTEGERS

template <class X, class Y, ptx::Major kXMajor = ptx::Major::kK, ptx::Major kYMajor = ptx::Major::kK>
struct StepProduct {
  // Issues the instructions, and does not wait for them.
  template <class Sum, int kWidth>
  __device__ __forceinline__ static void add(Sum (&sums)[kWidth / 2], const Boxes<kBoxLines>& x,
                                             const Boxes<kWidth>& y, bool accumulate) {
    ptx::wgmma_fence();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto left = quarter_of<kXMajor>(x, quarter);
      const auto right = quarter_of<kYMajor>(y, quarter);
      if constexpr (std::is_integral_v<Sum>) {
        byte_wgmma<X, Y>(sums, left, right, accumulate || quarter > 0);
      } else {
        ptx::wgmma<X>(sums, left, right, accumulate || quarter > 0);
      }
    }
    ptx::wgmma_commit();
  }
};

// Calls visit with the StepProduct of the operands' types and layouts. An epilogue that knows them names it
// Step.
template <class Sum, class Epilogue, class Visit>
__device__ __forceinline__ void with_step_product(const Parameters& parameters, Visit visit) {
  using enum ptx::Major;
  [[maybe_unused]] const Product& product = parameters.product;
  if constexpr (requires { typename Epilogue::Step; }) {
    visit(typename Epilogue::Step{});
  } else if constexpr (std::is_integral_v<Sum>) {
    if (product.x_dtype == DType::kU8) return visit(StepProduct<uint8_t, int8_t>{});
    if (product.y_dtype == DType::kU8) return visit(StepProduct<int8_t, uint8_t>{});
    visit(StepProduct<int8_t, int8_t>{});
  } else {
    const auto with_type = [&]<class T>(T) {
      if (parameters.x.along_depth) {
        return parameters.y.along_depth ? visit(StepProduct<T, T, kK, kK>{})
                                        : visit(StepProduct<T, T, kK, kMN>{});
      }
      return parameters.y.along_depth ? visit(StepProduct<T, T, kMN, kK>{})
                                      : visit(StepProduct<T, T, kMN, kMN>{});
    };
    product.x_dtype == DType::kF16 ? with_type(Float16{}) : with_type(BFloat16{});
  }
}

}  // namespace seqkern::cuda::matmul::hopper
