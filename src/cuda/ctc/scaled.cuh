// Arithmetic on Scaled numbers, which needs no exp and no log.
//
// A mantissa is never 0. A chunk of the recursion takes it from [1, 2) to no less than 2^-4 and no more than
// 2^18, so it is normalised only between chunks.
#pragma once

#include "cuda/exponential.cuh"
#include "gpu/ctc/workspace.h"

namespace seqkern::cuda {

using gpu::Scaled;

// Exponents saturate here, where the sum of two still fits an int.
inline constexpr int kZeroExponent = -1'000'000'000;

__device__ __forceinline__ constexpr Scaled scaled_zero() { return {1, kZeroExponent}; }
__device__ __forceinline__ constexpr Scaled scaled_one() { return {1, 0}; }

// Sums of zeros creep upward by up to 1.6 bits a frame, and stay far below this.
__device__ __forceinline__ bool is_zero(Scaled value) { return value.exponent < kZeroExponent / 5 * 4; }

// mantissa * 2^shift. A lower shift than -100 would change no sum, and could leave the normal range.
__device__ __forceinline__ float shifted(float mantissa, int shift) {
  return __int_as_float(__float_as_int(mantissa) + max(shift, -100) * (1 << 23));
}

__device__ __forceinline__ Scaled operator+(Scaled a, Scaled b) {
  const int exponent = max(a.exponent, b.exponent);
  return {shifted(a.mantissa, a.exponent - exponent) + shifted(b.mantissa, b.exponent - exponent), exponent};
}

__device__ __forceinline__ Scaled operator*(Scaled a, Scaled b) {
  return {__fmul_rn(a.mantissa, b.mantissa), __viaddmax_s32(a.exponent, b.exponent, kZeroExponent)};
}

__device__ __forceinline__ Scaled normalised(Scaled value) {
  const int bits = __float_as_int(value.mantissa);
  return {__int_as_float((bits & 0x007FFFFF) | 0x3F800000), value.exponent + (bits >> 23) - 127};
}

// exp(logit - reference), for a reference that is no less than the logit. NaN gives zero. The difference and
// its product with log2(e) are each kept in two floats, so large logits cost no accuracy.
__device__ __forceinline__ Scaled scaled_exp(float logit, float reference) {
  constexpr float kLog2eRest = 1.92596299e-8F;
  const float difference = logit - reference;
  if (!(difference > kZeroExponent / 2 * 1.25F)) return scaled_zero();
  const float from_reference = difference - logit;
  const float lost = (logit - (difference - from_reference)) - (reference + from_reference);
  const float whole = rintf(difference * kLog2e);
  const float rest = fmaf(difference, kLog2e, -whole) + fmaf(difference, kLog2eRest, lost * kLog2e);
  const float carry = rintf(rest);
  return {exp2f(rest - carry), static_cast<int>(whole) + static_cast<int>(carry)};
}

}  // namespace seqkern::cuda
