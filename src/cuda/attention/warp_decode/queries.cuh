// A block's queries in shared memory. Its first warps fetch them.
#pragma once

#include <cstdint>

#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/warp_decode/shape.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/byte_units.cuh"

namespace seqkern::cuda::warp_decode {

template <class Shape>
class QueryTile {
  static constexpr int kThreads = kFewestWarps * kWarpSize;
  static constexpr int kRowPieces = Shape::kChannels / 8;

 public:
  static constexpr int kPitch = (kRowPieces + 1) * sizeof(uint4);

  __device__ __forceinline__ const std::byte* data() const {
    return reinterpret_cast<const std::byte*>(pieces_);
  }

  // For keys of 8 bits.
  __device__ __forceinline__ float unit(int row) const { return units_[row]; }

  __device__ __forceinline__ void fetch(const AttentionInputs& inputs, const mma::GroupedQueries& rows) {
    for_each_row([&](int row) {
      const auto* from = static_cast<const uint16_t*>(inputs.q.data) +
                         inputs.q.offset(rows.origin, rows.head(row), rows.query(row)) + piece() * 8;
      ptx::copy_async<16>(&pieces_[row][piece()], from, row < rows.count & piece() * 8 < inputs.head_dim);
    });
    ptx::commit_copies();
  }

  // After the thread's copies have arrived. The whole block calls it.
  __device__ __forceinline__ void publish(DType dtype) {
    if constexpr (Shape::kHasBytes) for_each_row([&](int row) { make_f16(row, dtype); });
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static int piece() { return threadIdx.x % kRowPieces; }

  // Of which the thread has a piece.
  template <class Visit>
  __device__ __forceinline__ static void for_each_row(Visit visit) {
    if (threadIdx.x >= kThreads) return;
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kRowPieces) visit(row + threadIdx.x / kRowPieces);
  }

  // With the channels in the order of a ByteTile's products.
  __device__ __forceinline__ void make_f16(int row, DType dtype) {
    const uint4 own = pieces_[row][piece()];
    const uint32_t pairs[4] = {own.x, own.y, own.z, own.w};
    float2 wide[4];
    float largest = 0;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      wide[index] = dtype == DType::kF16 ? unpack<Float16>(pairs[index]) : unpack<BFloat16>(pairs[index]);
      largest = fmaxf(largest, fmaxf(fabsf(wide[index].x), fabsf(wide[index].y)));
    }
    const QueryUnit unit(maximum_over_lanes(largest, kRowPieces));
    if (piece() == 0) units_[row] = unit.value();
    __syncwarp();
    const auto pair_at = [&](int index) { return unit.in_units(wide[index].x, wide[index].y); };
#pragma unroll
    for (int odd = 0; odd < 2; ++odd)
      reinterpret_cast<uint2*>(&pieces_[row][piece() / 2 * 2 + odd])[piece() % 2] = {pair_at(odd),
                                                                                     pair_at(2 + odd)};
  }

  uint4 pieces_[kRows][kRowPieces + 1];
  float units_[kRows];
};

}  // namespace seqkern::cuda::warp_decode
