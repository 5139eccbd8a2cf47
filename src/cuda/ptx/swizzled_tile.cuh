// The layout in shared memory that TMA, wgmma and the matrix loads and stores all agree on.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace seqkern::cuda::ptx {

// A matrix stored as panels that are 128 bytes wide, one after the other. Within a row of a panel, the
// 16-byte pieces are permuted by the row's number. Declare it inside the block's shared storage.
template <class T, int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanelColumns = kSwizzleBytes / sizeof(T);
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kSwizzleBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0);

  unsigned char bytes[kBytes];

  __device__ __forceinline__ static uint32_t offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kSwizzleBytes +
           (column % kPanelColumns * uint32_t{sizeof(T)} ^ row % 8 * 16);
  }

  // An offset or address in the first panel, `columns` further on. Its own column must lack their bits.
  __device__ __forceinline__ static uint32_t moved_right(uint32_t start, uint32_t columns) {
    return (start ^ columns % kPanelColumns * uint32_t{sizeof(T)}) + columns / kPanelColumns * kPanelBytes;
  }

  __device__ __forceinline__ uint32_t address(int row = 0, int column = 0) const {
    return shared_address(bytes) + offset(row, column);
  }

  // As an operand that sums over 16 columns from `column`. Its M or N rows start at `row`, a multiple of 8.
  __device__ __forceinline__ SharedOperand<Major::kK> summing_columns(int row, int column) const {
    return {operand_bits(row, column)};
  }

  // As an operand whose sum runs over 16 rows from `row`. Its M or N columns start at `column`, with a panel.
  __device__ __forceinline__ SharedOperand<Major::kMN> summing_rows(int row, int column = 0) const {
    return {operand_bits(row, column)};
  }

  // Loads as many rows, from `row` on, as the map's box has tokens. The caller announces their bytes.
  __device__ __forceinline__ void load(const TensorMap& map, BoxOrigin from, Mbarrier& barrier, int row = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, from.channel += kPanelColumns) {
      tma_load(address() + panel * kPanelBytes + row * kSwizzleBytes, map, from, barrier);
    }
  }

  // Stores as many rows, from `row` on, as the map's box has tokens. The caller commits.
  __device__ __forceinline__ void store(const TensorMap& map, BoxOrigin to, int row = 0) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, to.channel += kPanelColumns) {
      tma_store(map, to, address() + panel * kPanelBytes + row * kSwizzleBytes);
    }
  }

  // One thread calls it. Neighbours that clear neighbouring rows meet in no bank.
  __device__ __forceinline__ void clear_row(int row) {
#pragma unroll
    for (int column = 0; column < kPanels * kPanelColumns; column += 16 / sizeof(T))
      *reinterpret_cast<uint4*>(bytes + offset(row, column)) = {};
  }

  // A warp's 16 x 16 block of 16-bit elements, from or to four registers in the layout of wgmma's A.
  __device__ __forceinline__ void read_block(int row, int column, uint32_t* to) const {
    load_matrices(to, lane_address(row, column));
  }

  __device__ __forceinline__ void write_block(int row, int column, const uint32_t* from) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address(row, column)),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
  }

  // The same, for registers that hold the block's transpose.
  __device__ __forceinline__ void read_block_transposed(int row, int column, uint32_t* to) const {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(lane_address(row, column))
                 : "memory");
  }

 private:
  // The hardware applies the swizzle itself, to the addresses that it derives from this one.
  __device__ __forceinline__ uint32_t operand_bits(int row, int column) const {
    const uint32_t start =
        column / kPanelColumns * kPanelBytes + row * kSwizzleBytes + column % kPanelColumns * sizeof(T);
    return (shared_address(bytes) & 0x3ffff) / 16 + (start / 16 + (kPanelBytes / 16 << 16));
  }

  // Written so that all blocks of a row of blocks share one register, but for an XOR with a constant.
  __device__ __forceinline__ uint32_t lane_address(uint32_t row, uint32_t column) const {
    static_assert(sizeof(T) == 2);
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t first = address(row + lane % 16, lane / 16 * 8);
    return moved_right(first, column);
  }
};

}  // namespace seqkern::cuda::ptx
