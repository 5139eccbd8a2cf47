// Products of bf16 pairs on AMX tiles. float_products.h explains the members.
#pragma once

#include "cpu/gemm/pair_products.h"
#include "cpu/simd/amx.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Tiles 0 to 3 hold up to 2 x 2 sums, 4 and 5 the left operand, 6 and 7 the right one. meanwhile() is called
// after each product of two tiles, for work on the vector registers that runs beside it.
template <int kRows, int kColumns, class Step, class Word, class Real, class Meanwhile = Idle>
SEQKERN_HOST_INLINE void tile_microkernel(Matrix<Word> a, Matrix<Word> b, Matrix<Real> c, int64_t depth,
                                          Update update, Meanwhile meanwhile = {}) {
  const auto for_each_sum = [](auto body) {
    body.template operator()<0, 0>();
    if constexpr (kColumns > 1) body.template operator()<0, 1>();
    if constexpr (kRows > 1) body.template operator()<1, 0>();
    if constexpr (kRows > 1 && kColumns > 1) body.template operator()<1, 1>();
  };
  for_each_sum([&]<int kRow, int kColumn>() {
    if (update == Update::kAssign) return tile_zero<2 * kRow + kColumn>();
    tile_load<2 * kRow + kColumn>(&c(kRow * kTileSide, kColumn * kTileSide), c.pitch);
  });
  for (int64_t step = 0; step < depth; step += kTileSide) {
    for_each_sum([&]<int kRow, int kColumn>() {
      if constexpr (kColumn == 0) tile_load<4 + kRow>(&a(kRow * kTileSide, step), a.pitch);
      if constexpr (kRow == 0) Step::template load_right<6 + kColumn>(&b(step, kColumn * kTileSide), b.pitch);
      Step::template accumulate<2 * kRow + kColumn, 4 + kRow, 6 + kColumn>();
      meanwhile();
    });
  }
  for_each_sum([&]<int kRow, int kColumn>() {
    tile_store<2 * kRow + kColumn>(&c(kRow * kTileSide, kColumn * kTileSide), c.pitch);
  });
}

// The instructions of a step that differ between products.
struct PairTileStep {
  template <int kTile>
  SEQKERN_HOST_INLINE static void load_right(const void* source, int64_t pitch) {
    tile_load<kTile>(source, pitch);
  }

  template <int kSum, int kLeft, int kRight>
  SEQKERN_HOST_INLINE static void accumulate() {
    tile_multiply_add<kSum, kLeft, kRight>();
  }
};

struct TileProducts : PairProducts {
  static constexpr int64_t kStep = kPack * kTileSide;

  using Scope = TileScope;

  // A tile cannot be loaded by columns.
  using Left = Matrix<Word>;
  [[gnu::flatten]] static Left transpose_as_left(Matrix<Word> rows, int64_t count, int64_t channels,
                                                 Matrix<Word> scratch) {
    for (int64_t row = 0; row < count; row += kStep) {
      for (int64_t channel = 0; channel < channels; channel += kTileSide) {
        U32 square[kTileSide];
        unroll<kTileSide>(
            [&](int line) { square[line] = pair_rows(rows.from(row + kPack * line), channel); });
        transpose(square);
        unroll<kTileSide>([&](int line) { store(&scratch(channel + line, row / kPack), square[line]); });
      }
    }
    return scratch;
  }
  static Matrix<Word> take_left_scratch(WorkspaceCarver& carver, int64_t count, int64_t channels) {
    return take_staggered<Word>(carver, round_up(channels, kTileSide), count / kPack);
  }

  [[gnu::noinline]] static void multiply(Left a, Matrix<Word> b, Matrix<Real> c, ProductShape shape,
                                         Update update, Prefetcher& ahead) {
    int64_t row = 0;
    for (; row + kTileSide < shape.rows; row += 2 * kTileSide)
      multiply_strip<2>(a.from(row), b, c.from(row), shape, update, ahead);
    if (row < shape.rows) multiply_strip<1>(a.from(row), b, c.from(row), shape, update, ahead);
  }

 private:
  template <int kRows>
  static void multiply_strip(Left a, Matrix<Word> b, Matrix<Real> c, ProductShape shape, Update update,
                             Prefetcher& ahead) {
    int64_t column = 0;
    for (; column + kTileSide < shape.columns; column += 2 * kTileSide) {
      ahead.advance(6);
      tile_microkernel<kRows, 2, PairTileStep>(a, b.from(0, column), c.from(0, column), shape.depth, update);
    }
    if (column < shape.columns)
      tile_microkernel<kRows, 1, PairTileStep>(a, b.from(0, column), c.from(0, column), shape.depth, update);
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
