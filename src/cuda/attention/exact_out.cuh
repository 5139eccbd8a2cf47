// The result of 16-bit inputs in more than 16 bits: as f32, or with a remainder. `plain` is a value as a call
// for 16 bits would round it, and `exact` is divided by the sum of the rounded weights.
#pragma once

#include "backend/attention_problem.h"
#include "cuda/element.cuh"
#include "cuda/pairs.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda {

__device__ __forceinline__ float2 operator*(float2 pair, float factor) {
  return {pair.x * factor, pair.y * factor};
}

// Adds a quarter of the sum of each row of a fragment of weights, so that a row's four lanes add up to it.
template <class T>
__device__ __forceinline__ void count_weights(float (&sums)[4], const uint32_t (&weights)[4]) {
  constexpr uint32_t kQuarters = std::is_same_v<T, Float16> ? 0x34003400 : 0x3E803E80;
  ptx::mma<T>(sums, weights, kQuarters, kQuarters);
}

template <class T>
__device__ __forceinline__ uint32_t remainders_of(float2 exact, uint32_t rounded) {
  return pack<BFloat16>(exact.x - unpack<T>(rounded).x, exact.y - unpack<T>(rounded).y);
}

// The tensor that takes what 16 bits cannot hold.
__device__ __forceinline__ const HeadsView& exact_view(const AttentionProblem& problem) {
  return problem.out_remainder ? problem.out_remainder : problem.out;
}

// Writes two adjacent channels of that tensor.
template <class T>
__device__ __forceinline__ void store_exact_pair(const HeadsView& view, int64_t offset, float2 exact,
                                                 float2 plain) {
  if (view.dtype == DType::kF32) {
    *reinterpret_cast<float2*>(static_cast<float*>(view.data) + offset) = exact;
  } else {
    *reinterpret_cast<uint32_t*>(static_cast<BFloat16*>(view.data) + offset) =
        remainders_of<T>(exact, pack<T>(plain.x, plain.y));
  }
}

// The same for one channel, of a result of any type.
__device__ __forceinline__ void store_exact(const HeadsView& view, int64_t offset, DType dtype, float exact,
                                            float plain) {
  if (view.dtype == DType::kF32) {
    static_cast<float*>(view.data)[offset] = exact;
  } else {
    static_cast<BFloat16*>(view.data)[offset].bits = pack<BFloat16>(exact - rounded_to(dtype, plain), 0);
  }
}

}  // namespace seqkern::cuda
