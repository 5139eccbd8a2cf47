// Dropout's draws, in the layout of the tensor cores' sums.
//
// A strip is 16 rows of scores by up to 64 columns. Bit 4 n + 2 r + c of a lane's word belongs to its row r,
// which is lane / 4 + 8 r, and to column 8 n + 2 (lane % 4) + c. A whole warp draws a strip, and each lane
// runs the generator twice.
#pragma once

#include <cstdint>

#include "backend/attention/weight_dropout.h"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda {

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

// What dropout multiplies the weights by that it keeps.
__device__ __forceinline__ float kept_scale(const AttentionInputs& inputs) {
  if (!inputs.has_dropout) return 1;
  constexpr float kOne = 65536;
  const auto rate = static_cast<float>(WeightDropout({inputs.dropout.p}).rate);
  return rate < kOne ? __fdividef(kOne, kOne - rate) : 0;
}

// The index is a multiple of 16.
__device__ __forceinline__ uint32_t kept_of_sixteen(const WeightDropout& rule, uint64_t index) {
  return rule.kept_bits(static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32),
                        DeviceWideMultiply{});
}

// For a weight that has no neighbours to share a draw with. `row` is the dropout index of its key 0.
__device__ __forceinline__ uint32_t kept_of_one(const WeightDropout& rule, uint64_t row, int key) {
  return kept_of_sixteen(rule, row + (key & ~15)) >> (key & 15) & 1;
}

// Those of index_of(0) in the low half, and of index_of(1) in the high. Two generators abreast hide each
// other's latency, where there are registers for them.
template <bool kAbreast, class IndexOf>
__device__ __forceinline__ uint32_t kept_of_two_blocks(const WeightDropout& rule, IndexOf index_of) {
  if (kAbreast && rule.rate % 256 == 0)
    return kept_of_sixteen(rule, index_of(0)) | kept_of_sixteen(rule, index_of(1)) << 16;
  uint32_t bits = 0;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) bits |= kept_of_sixteen(rule, index_of(half)) << 16 * half;
  return bits;
}

// Rows are queries. index_of(r) is the dropout index of the lane's row r at column 0.
template <int kColumns, bool kAbreast = false, class IndexOf>
__device__ __forceinline__ uint32_t kept_of_strip(const WeightDropout& rule, IndexOf index_of) {
  const int place = thread_in_branch() % 4;
  const uint32_t own =
      kept_of_two_blocks<kAbreast>(rule, [&](int row) { return index_of(row) + 16 * place; });
  uint32_t kept = 0;
#pragma unroll
  for (int block = 0; block < kColumns / 16; ++block) {
    const uint32_t pairs = __shfl_sync(kAllLanes, own, block, 4) >> 2 * place & 0x03030303;
    kept |= pairs * 0x01100440 >> 24 << 8 * block;  // Gathers the pairs of bytes 0, 2, 1 and 3.
  }
  return kept;
}

// Rows are consecutive keys. index_of(column) is that query's dropout index at row 0, for columns below 64.
template <int kColumns, bool kAbreast = false, class IndexOf>
__device__ __forceinline__ uint32_t kept_of_transposed_strip(const WeightDropout& rule, IndexOf index_of) {
  const int lane = thread_in_branch() % kWarpSize;
  const uint32_t own =
      kept_of_two_blocks<kAbreast>(rule, [&](int half) { return index_of(2 * lane + half); });
  uint32_t kept = 0;
#pragma unroll
  for (int n = 0; n < kColumns / 8; ++n) {
    const uint32_t bits = __shfl_sync(kAllLanes, own, 4 * n + lane % 4) >> lane / 4 & 0x01010101;
    kept |= bits * 0x10402080 >> 28 << 4 * n;  // Gathers the bits of bytes 0, 2, 1 and 3.
  }
  return kept;
}

}  // namespace seqkern::cuda
