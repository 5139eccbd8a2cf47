// The arithmetic on scores that all families of kernels share.
//
// A masked score stays in natural units until its row's maximum or lse has been subtracted: times log2(e), a
// mask of finfo.min would overflow to -inf.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "backend/attention_problem.h"
#include "core/philox.h"
#include "cuda/attention/score_rule.h"
#include "cuda/element.cuh"
#include "cuda/exponential.cuh"
#include "cuda/lanes.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda {

// The hardware's tanh promises 11 good bits, which is enough for bf16 alone. Hopper's has 16.
template <class T>
__device__ __forceinline__ float tanh_for(float x) {
#if __CUDA_ARCH__ == 900
  constexpr bool kSuffices = sizeof(T) == 2;
#else
  constexpr bool kSuffices = std::is_same_v<T, BFloat16>;
#endif
  if constexpr (kSuffices) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  } else {
    return tanhf(x);
  }
}

// The score is `cap` times this, and its slope is 1 less the square of it.
template <class T>
__device__ __forceinline__ float bounded(const ScoreRule& rule, float product) {
  return tanh_for<T>(product * rule.early);
}

// What a mask adds to a score.
__device__ __forceinline__ float mask_bias(const ConstHeadsView& mask, int64_t offset) {
  if (mask.dtype == DType::kBool) return static_cast<const uint8_t*>(mask.data)[offset] ? 0.F : -INFINITY;
  return load(mask, offset);
}

// What to subtract from a row's scores, given their maximum or lse. A row of only -inf must not become NaN.
__device__ __forceinline__ float row_shift(float maximum) { return maximum == -INFINITY ? 0.F : maximum; }

// The factor that normalises a row. An empty row gives zeros, and a sum of NaN stays NaN.
__device__ __forceinline__ float row_normaliser(float sum) { return sum == 0 ? 0.F : 1 / sum; }

// From the reference of a row's weights, and their damped sum.
__device__ __forceinline__ float row_lse(float reference, float sum, float late, float damping) {
  return fmaf(reference, late, __logf(sum * fast_exp2(damping)));
}

// 1, or NaN where a sequence's lengths or the dropout probability, read on the device, are out of range.
__device__ __forceinline__ float validity(const AttentionInputs& inputs, bool has_valid_lengths = true) {
  return has_valid_lengths && (!inputs.has_dropout || DropoutNumbers({inputs.dropout.p}).valid()) ? 1.F : NAN;
}

}  // namespace seqkern::cuda
