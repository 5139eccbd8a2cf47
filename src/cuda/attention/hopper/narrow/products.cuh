// The products of the narrow kernels. Each `start_` function commits a group of its own.
#pragma once

#include "cuda/attention/hopper/narrow/tiles.cuh"

namespace seqkern::cuda::hopper::narrow {

// result = left right^T
template <class T, int kColumns>
__device__ __forceinline__ void start_dot_products(Values& result, const Tile<T, kColumns>& left,
                                                   const Tile<T, kColumns>& right) {
  ptx::wgmma_fence();
#pragma unroll
  for (int channel = 0; channel < kColumns; channel += ptx::kWgmmaDepth) {
    ptx::wgmma<T>(result, left.summing_columns(0, channel), right.summing_columns(0, channel), channel > 0);
  }
  ptx::wgmma_commit();
}

// result = factors rows, for the channels from `first` on; or += if it `accumulates`.
template <class T, int kColumns, int kCount>
__device__ __forceinline__ void start_weighted_sum(float (&result)[kCount], Pairs& factors,
                                                   const Tile<T, kColumns>& rows, int first,
                                                   bool accumulates = false) {
  ptx::pin(factors);
  ptx::wgmma_fence();
#pragma unroll
  for (int row = 0; row < kTileRows; row += ptx::kWgmmaDepth) {
    ptx::wgmma<T>(result, factors + row / 4, rows.summing_rows(row, first), accumulates || row > 0);
  }
  ptx::wgmma_commit();
}

// sums += factors^T rows
template <class T, int kColumns>
__device__ __forceinline__ void start_transposed_sum(float (&sums)[kColumns / 2],
                                                     const Tile<T, kTileRows>& factors,
                                                     const Tile<T, kColumns>& rows) {
  ptx::wgmma_fence();
#pragma unroll
  for (int row = 0; row < kTileRows; row += ptx::kWgmmaDepth) {
    ptx::wgmma<T>(sums, factors.summing_rows(row), rows.summing_rows(row), true);
  }
  ptx::wgmma_commit();
}

// Waits for all products, whose registers these are.
template <class... Registers>
__device__ __forceinline__ void finish_products(Registers&... registers) {
  ptx::wgmma_wait<0>();
  (ptx::pin(registers), ...);
}

// Each warp writes its own rows.
template <class T>
__device__ __forceinline__ void write_factors(Tile<T, kTileRows>& tile, const Pairs& factors) {
#pragma unroll
  for (int column = 0; column < kTileRows; column += 16)
    tile.write_block(warp_row(), column, factors + column / 4);
}

}  // namespace seqkern::cuda::hopper::narrow
