// The layout of a wgmma's result, which ptx/wgmma.cuh describes.
#pragma once

namespace seqkern::cuda::hopper {

// Where register i of a thread's accumulator lies: in which of its two rows, which are 8 apart, and how many
// columns after its first.
__device__ __forceinline__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ int first_row_in_warp() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int first_column() { return threadIdx.x % 4 * 2; }

}  // namespace seqkern::cuda::hopper
