#pragma once

#include <numbers>

namespace seqkern::cuda {

inline constexpr float kLog2e = std::numbers::log2e_v<float>;

// One instruction, which flushes subnormal results to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// For code that is written over both types.
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }

}  // namespace seqkern::cuda
