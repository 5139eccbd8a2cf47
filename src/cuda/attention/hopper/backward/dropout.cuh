// Dropout in a warp's strip of a step.
//
// A lane draws for two queries and all 16 keys: bit 16 c + k of its word is for query 2 lane + c and key k.
#pragma once

#include <type_traits>

#include "cuda/attention/hopper/backward/warp_step.cuh"
#include "cuda/attention/kept_weights.cuh"

namespace seqkern::cuda::hopper::backward {

__device__ __forceinline__ uint32_t draw_dropout(const AttentionInputs& inputs, const WeightDropout& rule,
                                                 const WarpStep& at) {
  const int query = at.query + 2 * (thread_in_branch() % kWarpSize);
  const uint64_t first = inputs.dropout_index(at.job.index, at.head, query) + (at.job.first_key + at.row);
  return kept_of_two_blocks<true>(rule, [&](int c) { return first + inputs.dropout_index(0, 0, c); });
}

// Zeroes the weights that the lanes have not drawn. A pair takes three instructions, and no predicate.
__device__ __forceinline__ void drop(uint32_t drawn, StepPairs& weights) {
  const uint32_t to_signs = 0x80U >> thread_in_branch() % kWarpSize / 4;
#pragma unroll
  for (int j = 0; j < kStepQueries / 8; ++j) {
    uint32_t bits;  // Of lane 4 j + lane % 4.
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x31F, 0xFFFFFFFF;" : "=r"(bits) : "r"(drawn), "r"(4 * j));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint32_t mask;  // Each half is filled with the sign of a byte.
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(bits * to_signs), "r"(0xAA88 + 0x1111 * r));
      weights[2 * j + r] &= mask;
    }
  }
}

// Zeroes the gradients of those weights of a pair that are zero. One instruction compares both.
template <class T>
__device__ __forceinline__ float2 where_kept(uint32_t weights, float2 gradients) {
#define SEQKERN_WHERE_KEPT(type)                      \
  asm("{ .reg .pred p, q; setp.neu." type             \
      " p|q, %2, %3; selp.f32 %0, %0, 0f00000000, p;" \
      "selp.f32 %1, %1, 0f00000000, q; }"             \
      : "+f"(gradients.x), "+f"(gradients.y)          \
      : "r"(weights), "r"(0))
  if constexpr (std::is_same_v<T, Float16>) {
    SEQKERN_WHERE_KEPT("f16x2");
  } else {
    SEQKERN_WHERE_KEPT("bf16x2");
  }
#undef SEQKERN_WHERE_KEPT
  return gradients;
}

}  // namespace seqkern::cuda::hopper::backward
