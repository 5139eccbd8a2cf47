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
  return has_valid_lengths && (!inputs.has_dropout || DropoutRule({inputs.dropout.p}).valid()) ? 1.F : NAN;
}

// What dropout multiplies the weights by that it keeps.
__device__ __forceinline__ float kept_scale(const AttentionInputs& inputs) {
  if (!inputs.has_dropout) return 1;
  const float p = DropoutRule({inputs.dropout.p}).p;
  return p < 1 ? __fdividef(1, 1 - p) : 0;
}

// From a 64-bit product in C++ the compiler makes two instructions.
struct DeviceWideMultiply {
  __device__ __forceinline__ WideProduct<uint32_t> operator()(uint32_t a, uint32_t b) const {
    WideProduct<uint32_t> product;
    asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
        : "=r"(product.low), "=r"(product.high)
        : "r"(a), "r"(b));
    return product;
  }
};

// Bit j says whether element index + j is kept. The index is a multiple of 4, and the rule is active.
__device__ __forceinline__ uint32_t kept_of_four(const DropoutRule& rule, uint64_t index) {
  const auto block =
      rule.words(static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32), DeviceWideMultiply{});
  uint32_t bits = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) bits |= uint32_t{block.word[j] > rule.threshold} << j;
  return bits;
}

// For an element that has no neighbours to share a draw with. `row` is the dropout index of its key 0.
__device__ __forceinline__ uint32_t kept_of_one(const DropoutRule& rule, uint64_t row, int key) {
  return kept_of_four(rule, row + (key & ~3)) >> (key & 3) & 1;
}

// The next three serve a 16 x 8 accumulator of mma or wgmma, of which a lane holds rows lane / 4 and lane / 4
// + 8, and columns 2 (lane % 4) and the next. Bit j of the result belongs to the lane's register j. The whole
// warp calls them, and each lane runs the generator once.

// Rows are queries. `upper` and `lower` are the dropout indices of the lane's two rows at column 0.
__device__ __forceinline__ uint32_t kept_of_fragment(const DropoutRule& rule, uint64_t upper,
                                                     uint64_t lower) {
  const int lane = threadIdx.x % kWarpSize;
  const bool odd = lane % 2;
  const uint32_t own = kept_of_four(rule, (odd ? lower : upper) + (lane & 2) * 2);
  const uint32_t other = __shfl_xor_sync(kAllLanes, own, 1);
  return odd ? other >> 2 | (own & 12) : (own & 3) | (other & 3) << 2;
}

// Rows are consecutive keys. index_of(column) is the dropout index of that query at row 0.
template <class IndexOf>
__device__ __forceinline__ uint32_t kept_of_transposed_fragment(const DropoutRule& rule, IndexOf index_of) {
  const int lane = threadIdx.x % kWarpSize;
  const int row = lane / 4;
  // The four lanes that hold the same columns of four consecutive keys take one register's block each.
  const int query = lane % 4 * 2 + row % 2;
  const int key = (row & 4) + (row & 2) * 4;
  uint32_t bits = kept_of_four(rule, index_of(query) + key) << (row % 4 * 4);
  bits |= __shfl_xor_sync(kAllLanes, bits, 4);
  bits |= __shfl_xor_sync(kAllLanes, bits, 8);
  // Gathers bits 0, 4, 8 and 12.
  return (bits >> (row % 4) & 0x1111) * 0x1248 >> 12 & 15;
}

// The same for consecutive queries. `corner` is the dropout index of row 0 and column 0.
__device__ __forceinline__ uint32_t kept_of_transposed_fragment(const DropoutRule& rule, uint64_t corner) {
  return kept_of_transposed_fragment(rule, [&](uint64_t query) { return corner + (query << 22); });
}

}  // namespace seqkern::cuda
