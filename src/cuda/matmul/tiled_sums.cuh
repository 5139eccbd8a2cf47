// A block's kSide x kSide sums, in its threads' registers.
#pragma once

#include <cstdint>

#include "cuda/matmul/tiled_operand.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::matmul {

// What a step's product has to know of its operands.
struct OperandForms {
  bool x_by_lines;
  bool y_by_lines;
  DType x_dtype;
  DType y_dtype;
};

// On FMA, which keeps f32's accuracy. A thread has squares of 4 x 4 sums, 64 rows and columns apart.
template <int kSide>
class FmaSums {
  using Tile = OperandTile<float, kSide>;
  static constexpr int kApart = 64;
  static constexpr int kOwn = kSide / kApart * 4;

 public:
  __device__ __forceinline__ void add_product(const Tile& x, const Tile& y, const OperandForms&) {
#pragma unroll
    for (int term = 0; term < Tile::kDepth; ++term) {
      float left[kOwn];
      float right[kOwn];
      read(left, x.elements + Tile::place(false, first_row(), term));
      read(right, y.elements + Tile::place(false, first_column(), term));
#pragma unroll
      for (int row = 0; row < kOwn; ++row) {
#pragma unroll
        for (int column = 0; column < kOwn; ++column) sums_[row][column] += left[row] * right[column];
      }
    }
  }

  template <int kPitch>
  __device__ __forceinline__ void write(float (&to)[kSide][kPitch]) const {
#pragma unroll
    for (int row = 0; row < kOwn; ++row) {
#pragma unroll
      for (int column = 0; column < kOwn; column += 4) {
        const float* from = &sums_[row][column];
        float* place = &to[first_row() + row / 4 * kApart + row % 4][first_column() + column / 4 * kApart];
        *reinterpret_cast<float4*>(place) = {from[0], from[1], from[2], from[3]};
      }
    }
  }

 private:
  // A warp is 4 x 8 threads, so that it reads few different vectors.
  __device__ __forceinline__ static int first_row() {
    return (threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4) * 4;
  }
  __device__ __forceinline__ static int first_column() {
    return (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * 4;
  }

  __device__ __forceinline__ static void read(float (&to)[kOwn], const float* from) {
#pragma unroll
    for (int index = 0; index < kOwn; index += 4) {
      *reinterpret_cast<float4*>(to + index) = *reinterpret_cast<const float4*>(from + index / 4 * kApart);
    }
  }

  float sums_[kOwn][kOwn] = {};
};

// On the tensor cores. The warps are 2 x 4.
template <class T, int kSide>
class MmaSums {
  using Tile = OperandTile<T, kSide>;
  using Sum = SumOf<T>;
  static constexpr int kRowBlocks = kSide / 2 / 16;
  static constexpr int kColumnBlocks = kSide / 4 / 16;

 public:
  __device__ __forceinline__ void add_product(const Tile& x, const Tile& y, const OperandForms& forms) {
#pragma unroll
    for (int term = 0; term < Tile::kDepth; term += 2 * Tile::kVector) {
      uint32_t left[kRowBlocks][4];
      uint32_t right[kColumnBlocks][4];
      read(left, x, forms.x_by_lines, first_row(), term);
      read(right, y, forms.y_by_lines, first_column(), term);
      if constexpr (sizeof(T) == 2) {
        multiply<T, T>(left, right);
      } else if (forms.x_dtype == DType::kU8) {
        multiply<uint8_t, int8_t>(left, right);
      } else if (forms.y_dtype == DType::kU8) {
        multiply<int8_t, uint8_t>(left, right);
      } else {
        multiply<int8_t, int8_t>(left, right);
      }
    }
  }

  template <int kPitch>
  __device__ __forceinline__ void write(Sum (&to)[kSide][kPitch]) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
#pragma unroll
      for (int column = 0; column < 2 * kColumnBlocks; ++column) {
        Sum* pair = &to[first_row() + row * 8 + lane / 4][first_column() + column * 8 + lane % 4 * 2];
        pair[0] = sums_[row / 2][column][row % 2 * 2];
        pair[1] = sums_[row / 2][column][row % 2 * 2 + 1];
      }
    }
  }

 private:
  __device__ __forceinline__ static int first_row() { return threadIdx.x / kWarpSize / 4 * (kSide / 2); }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / kWarpSize % 4 * (kSide / 4); }

  // Blocks of 16 lines and two vectors of terms, each in the order of the instruction's left operand.
  template <int kBlocks>
  __device__ __forceinline__ static void read(uint32_t (&to)[kBlocks][4], const Tile& tile, bool by_lines,
                                              int line, int term) {
    const int lane = threadIdx.x % kWarpSize;
    if (sizeof(T) == 1 || by_lines) {
      const T* from = tile.elements + Tile::place(true, line + lane % 16, term + lane / 16 * Tile::kVector);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        ptx::load_matrices(to[block], from + block * 16 * Tile::kLinePitch);
    } else {
      const T* from =
          tile.elements + Tile::place(false, line + lane / 8 % 2 * 8, term + lane / 16 * 8 + lane % 8);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        ptx::load_transposed_matrices(to[block], from + block * 16);
    }
  }

  template <class X, class Y>
  __device__ __forceinline__ static void mma(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
#define SEQKERN_BYTE_MMA(types)                                              \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types                         \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (sizeof(T) == 2) {
      ptx::mma<T>(sums, a, b0, b1);
    } else if constexpr (std::is_unsigned_v<X>) {
      SEQKERN_BYTE_MMA("u8.s8");
    } else if constexpr (std::is_unsigned_v<Y>) {
      SEQKERN_BYTE_MMA("s8.u8");
    } else {
      SEQKERN_BYTE_MMA("s8.s8");
    }
#undef SEQKERN_BYTE_MMA
  }

  template <class X, class Y>
  __device__ __forceinline__ void multiply(const uint32_t (&left)[kRowBlocks][4],
                                           const uint32_t (&right)[kColumnBlocks][4]) {
#pragma unroll
    for (int row = 0; row < kRowBlocks; ++row) {
#pragma unroll
      for (int column = 0; column < 2 * kColumnBlocks; ++column) {
        mma<X, Y>(sums_[row][column], left[row], right[column / 2][column % 2],
                  right[column / 2][column % 2 + 2]);
      }
    }
  }

  Sum sums_[kRowBlocks][2 * kColumnBlocks][4] = {};
};

template <class T, int kSide>
using TileSums = std::conditional_t<sizeof(T) == 4, FmaSums<kSide>, MmaSums<T, kSide>>;

}  // namespace seqkern::cuda::matmul
