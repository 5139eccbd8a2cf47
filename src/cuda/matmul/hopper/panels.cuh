// A warp's way from its registers to out: panels of 16 rows of 128 bytes, through shared memory.
#pragma once

#include "cuda/matmul/hopper/tile.cuh"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::matmul::hopper {

using Panel = ptx::SwizzledTile<uint8_t, kWarpRows, ptx::kSwizzleBytes>;

template <class Bits>
inline constexpr int kPanelColumns = ptx::kSwizzleBytes / sizeof(Bits);

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// Where a thread's sum of this index lies: in which of its two rows, and how far after its first column.
__host__ __device__ constexpr int half_of(int index) { return index / 2 % 2; }
__host__ __device__ constexpr int place_of(int index) { return index / 4 * 8 + index % 2; }
__device__ __forceinline__ int own_row(int half) { return half * 8 + lane() / 4; }
__device__ __forceinline__ int own_first_column() { return lane() % 4 * 2; }

// One is filled while the copy engine reads the other.
class Panels {
 public:
  __device__ __forceinline__ explicit Panels(Panel (&both)[2]) : both_(both) {}

  // pair_at(index) gives the results of the panel's sums `index` and `index + 1`, as two Bits.
  template <class Bits, class PairAt>
  __device__ __forceinline__ const Panel& fill(PairAt pair_at) {
    Panel& panel = both_[next_];
    next_ ^= 1;
    if (lane() == 0) ptx::bulk_wait_read<1>();
    __syncwarp();
#pragma unroll
    for (int index = 0; index < kPanelColumns<Bits> / 2; index += 2) {
      const int offset =
          Panel::offset(own_row(half_of(index)), (own_first_column() + place_of(index)) * sizeof(Bits));
      *reinterpret_cast<decltype(pair_at(0))*>(panel.bytes + offset) = pair_at(index);
    }
    ptx::fence_async_shared();
    __syncwarp();
    return panel;
  }

  __device__ __forceinline__ static void store(const Panel& panel, const TensorBoxes& out, int row,
                                               int column, const Coordinates& at, bool adds = false) {
    if (lane() != 0) return;
    store_box(out, row, column, at, panel.address(), adds);
    ptx::bulk_commit();
  }

  // The memory of both, for an epilogue that fills neither.
  __device__ __forceinline__ uint4* vectors() const { return reinterpret_cast<uint4*>(both_); }

  __device__ __forceinline__ static void finish() {
    if (lane() == 0) ptx::bulk_wait_read();
  }

 private:
  Panel (&both_)[2];
  int next_ = 0;
};

}  // namespace seqkern::cuda::matmul::hopper
