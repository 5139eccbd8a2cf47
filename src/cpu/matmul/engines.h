// An engine multiplies one tile of the blocked product: an encoding, a microkernel, and the block sizes that
// suit it. The comments of the first hold for all.
#pragma once

#include "cpu/matmul/lookahead.h"
#include "cpu/matmul/packing.h"

#ifdef SEQKERN_SIMD_AMX
#include "cpu/gemm/tile_products.h"
#endif

namespace seqkern::cpu::SEQKERN_ISA {

// A left operand with any strides.
template <class Word>
struct Strided {
  const Word* data;
  int64_t row_stride;
  int64_t depth_stride;

  Word operator()(int64_t row, int64_t step) const { return data[row * row_stride + step * depth_stride]; }
  Strided from(int64_t row) const { return {data + row * row_stride, row_stride, depth_stride}; }
};

// c = a b or c += a b, for any number of rows and of whole vectors. Unlike multiply_on_vectors it is one
// function, as a call for each strip would take much of a tiny product's time.
template <class Encoding, class Word, class Sum>
[[gnu::noinline, gnu::flatten]] void multiply_any(const Strided<Word>& a, Matrix<Word> b, Matrix<Sum> c,
                                                  const ProductShape& shape, Update update) {
  Prefetcher idle;
  int64_t row = 0;
  const auto strips = [&]<int kRows>(int64_t end) {
    for (; row + kRows <= end; row += kRows) {
      multiply_strip<Encoding, kRows, kMicroVectors>(a.from(row), b, c.from(row), shape.columns, shape.depth,
                                                     update, idle);
    }
  };
  strips.template operator()<kMicroRows>(shape.rows % kMicroRows == 2 ? shape.rows - 8 : shape.rows);
  strips.template operator()<4>(shape.rows);
  strips.template operator()<2>(shape.rows);
  strips.template operator()<1>(shape.rows);
}

template <class Coding>
struct VectorEngine {
  using Encoding = Coding;
  using LeftEncoding = Coding;  // What x is packed by.
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;

  static constexpr int64_t kTileRows = kMicroRows;
  // Whole panels, and enough work to repay a call.
  static constexpr int64_t kTileColumns = 256 / sizeof(Sum);
  static constexpr int64_t kGroupRows = 48;  // Packed at once: whole tiles, and whole vectors to transpose.
  static constexpr int64_t kRowStep = 1;     // A tile's rows and words are rounded up to multiples of these.
  static constexpr int64_t kWordStep = 1;
  // Bytes multiply so fast that it pays to take deeper blocks, which fill more of the level 2 cache.
  static constexpr int64_t kDepthWords = Encoding::kPack == 4 ? 512 : 256;
  static constexpr int64_t kCacheSixteenths = Encoding::kPack == 4 ? 10 : 5;

  // More of either, if that takes the whole depth as one block, or all columns at once. It pays where
  // packing is slow beside the products.
  static constexpr bool kIsBF16 = Encoding::kPack == 2 && std::is_floating_point_v<Sum>;
  static constexpr int64_t kWholeDepthWords = kIsBF16 ? 320 : kDepthWords;
  static constexpr int64_t kWholeCacheSixteenths = kIsBF16 ? 12 : kCacheSixteenths;
  static constexpr bool kReadsLeftInPlace = std::is_floating_point_v<Sum>;
  static constexpr bool kFetchesRight = true;  // The next block of a large y, during the products.

  // Packing a word takes as long as this many of its multiplications.
  static constexpr int64_t kPackingCost = 16;

  struct Scope {};

  // Follows the packing of a block. Each panel has a spare row after its words.
  static void adapt_right(Panels<Word> /*right*/, int64_t /*columns*/, int64_t /*words*/) {}

  SEQKERN_HOST_INLINE static void multiply(Matrix<Word> a, Word* panel, int64_t panel_stride, Matrix<Sum> c,
                                           const ProductShape& shape, Update update, Lookahead& ahead) {
    if (shape.rows == kTileRows) {
      const auto multiply_with = [&](auto meanwhile) {
        multiply_whole_strip(a, panel, panel_stride, c, shape.columns, shape.depth, update, meanwhile);
      };
      return ahead.is_done() ? multiply_with(Idle{}) : multiply_with([&ahead] { return ahead.advance(); });
    }
    for (int64_t column = 0; column < shape.columns; column += kPanel, panel += panel_stride) {
      for (int64_t step = 0; step < shape.depth; step += kTurnSteps) ahead.advance();
      multiply_any<Encoding>(Strided<Word>{a.data, a.pitch, 1}, Matrix<Word>{panel, kPanel},
                             c.from(0, column),
                             {shape.rows, lesser(shape.columns - column, kPanel), shape.depth}, update);
    }
  }

 private:
  static constexpr int64_t kPanel = Panels<Word>::kWidth;

  // Takes kVectors of each panel, and leaves a narrower last one to the next instance.
  template <int kVectors = kPanelVectors, class Meanwhile>
  [[gnu::noinline, gnu::flatten]] static void multiply_whole_strip(Matrix<Word> a, Word* panel,
                                                                   int64_t panel_stride, Matrix<Sum> c,
                                                                   int64_t columns, int64_t words,
                                                                   Update update, Meanwhile meanwhile) {
    for (; columns >= kVectors * kLanes<Word>; columns -= kPanel, panel += panel_stride, c.data += kPanel) {
      microkernel<kTileRows, kVectors, Encoding>(a, Matrix<Word>{panel, kPanel}, c, words, update, meanwhile);
    }
    if constexpr (kVectors > 1) {
      if (columns > 0)
        multiply_whole_strip<kVectors - 1>(a, panel, panel_stride, c, columns, words, update, meanwhile);
    }
  }
};

#if defined(SEQKERN_SIMD_AVX512) || defined(SEQKERN_SIMD_NEON)
struct VectorQuads : IntegerQuads {
  SEQKERN_HOST_INLINE static U32 accumulate(U32 a, U32 b, U32 sums) { return add_quad_products(a, b, sums); }
};

struct FlippedQuads : VectorQuads {};

template <>
inline constexpr bool kStartsFromSpareRow<FlippedQuads> = true;

// For an x whose bytes are not of the instruction's kind, signed or unsigned. Flipping their top bits makes
// them so, and adds to each what a zero becomes. Sums start from minus the products of those flipped zeros.
struct FlippingEngine : VectorEngine<FlippedQuads> {
  static constexpr uint32_t kTopBits = 0x80808080;
  static constexpr int64_t kWidth = kLanes<Word>;

  struct LeftEncoding : IntegerQuads {
    SEQKERN_HOST_INLINE static U32 along(const uint8_t* source) {
      return IntegerQuads::along(source) ^ kTopBits;
    }
    SEQKERN_HOST_INLINE static U32 across(const uint8_t* source, int64_t depth_stride) {
      return IntegerQuads::across(source, depth_stride) ^ kTopBits;
    }
  };

  static void adapt_right(Panels<Word> right, int64_t columns, int64_t words) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      const Matrix<Word> panel = right.at(0, column);
      U32 excess{};
      for (int64_t word = 0; word < words; ++word)
        excess = add_quad_products(splat(kTopBits), load(panel[word]), excess);
      store(panel[words], -excess);
    }
  }
};
#endif

#ifdef SEQKERN_SIMD_AMX
// LeftElement is BFloat16, int8_t or uint8_t.
template <class Encoding, class LeftElement>
struct TileEngine : VectorEngine<Encoding> {
  using Word = typename Encoding::Word;
  using Sum = typename Encoding::Sum;

  static constexpr int64_t kTileRows = 2 * kTileSide;
  static constexpr int64_t kTileColumns = Panels<Word>::kWidth;
  static constexpr int64_t kGroupRows = kTileRows;
  static constexpr int64_t kRowStep = kTileSide;
  static constexpr int64_t kWordStep = kTileSide;
  static constexpr int64_t kDepthWords = 256;
  static constexpr int64_t kCacheSixteenths = 5;
  static constexpr int64_t kWholeDepthWords = kDepthWords;
  static constexpr int64_t kWholeCacheSixteenths = kCacheSixteenths;
  static constexpr bool kReadsLeftInPlace = false;
  static constexpr bool kFetchesRight = false;
  static constexpr int64_t kPackingCost = 128;

  using Scope = TileScope;

  SEQKERN_HOST_INLINE static void multiply(Matrix<Word> a, Word* panel, int64_t /*panel_stride*/,
                                           Matrix<Sum> c, const ProductShape& shape, Update update,
                                           Lookahead& ahead) {
    const Matrix<Word> b{panel, Panels<Word>::kWidth};
    const auto multiply_tiles = [&]<int kRows, int kColumns>() {
      static_assert(kTurnSteps == kTileSide);
      tile_microkernel<kRows, kColumns, Step>(a, b, c, shape.depth, update,
                                              [&ahead, products = 0U]() mutable {
                                                if (products++ % (kRows * kColumns) == 0) ahead.advance();
                                              });
    };
    if (shape.rows > kTileSide) {
      if (shape.columns > kTileSide) return multiply_tiles.template operator()<2, 2>();
      return multiply_tiles.template operator()<2, 1>();
    }
    if (shape.columns > kTileSide) return multiply_tiles.template operator()<1, 2>();
    multiply_tiles.template operator()<1, 1>();
  }

 private:
  struct Step {
    // The hint keeps the panels, which stream by, from pushing the left rows out of the level 1 cache.
    template <int kTile>
    SEQKERN_HOST_INLINE static void load_right(const void* source, int64_t pitch) {
      asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(pitch), "i"(kTile) : "memory");
    }

    template <int kSum, int kLeft, int kRight>
    SEQKERN_HOST_INLINE static void accumulate() {
      if constexpr (std::is_same_v<LeftElement, BFloat16>) {
        tile_multiply_add<kSum, kLeft, kRight>();
      } else if constexpr (std::is_signed_v<LeftElement>) {
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
      } else {
        asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
      }
    }
  };
};
#endif

}  // namespace seqkern::cpu::SEQKERN_ISA
