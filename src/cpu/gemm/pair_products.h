// Products of bf16 pairs with f32 sums, on AVX-512 BF16. float_products.h explains the members.
#pragma once

#include "core/views.h"
#include "cpu/gemm/microkernel.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct PairProducts {
  using Real = float;
  using Word = uint32_t;
  static constexpr int64_t kPack = 2;
  static constexpr int64_t kStep = 2;

  struct Scope {};

  static void pack_row(const ConstHeadsView& view, const void* source, int64_t count, Word* target,
                       int64_t words) {
    const auto* numbers = static_cast<const BFloat16*>(source);
    const int64_t stride = view.channel_stride;
    for (int64_t word = 0; word < words; word += kLanes<Word>) {
      const int64_t first = word * kPack;
      if (stride == 1) {
        const auto present = static_cast<__mmask32>((uint64_t{1} << clamped(count - first, 0, 32)) - 1);
        store(target + word, bits_as<U32>(_mm512_maskz_loadu_epi16(present, numbers + first)));
      } else {
        const int64_t second = first + kLanes<Real>;
        store(target + word,
              pair_neighbours(gather<Real>(numbers + first * stride, stride, count - first),
                              gather<Real>(numbers + second * stride, stride, count - second)));
      }
    }
  }

  static Matrix<Word> repack_as_right(Matrix<Word> rows, int64_t count, int64_t channels,
                                      Matrix<Word> scratch) {
    for (int64_t row = 0; row < count; row += kPack) {
      for (int64_t channel = 0; channel < channels; channel += kLanes<Word>)
        store(&scratch(row / kPack, channel), pair_rows(rows.from(row), channel));
    }
    return scratch;
  }

  using Left = Transposed<Word>;
  static Left transpose_as_left(Matrix<Word> rows, int64_t count, int64_t channels, Matrix<Word> scratch) {
    return {repack_as_right(rows, count, channels, scratch).data, scratch.pitch};
  }
  static Matrix<Word> take_left_scratch(WorkspaceCarver& carver, int64_t count, int64_t channels) {
    return take_staggered<Word>(carver, count / kPack, channels);
  }

  static U32 pack_along_row(const F32 (&vectors)[kPack]) { return pair_neighbours(vectors[0], vectors[1]); }
  static U32 pack_along_column(const F32 (&vectors)[kPack]) { return pair_lanes(vectors[0], vectors[1]); }

  template <class AnyLeft>
  static void multiply(AnyLeft a, Matrix<Word> b, Matrix<Real> c, ProductShape shape, Update update,
                       Prefetcher& ahead) {
    multiply_any_width(a, b, c, shape, update, ahead);
  }

 protected:
  // The first two of some packed rows, from `channel` on, with each channel's numbers as a pair.
  static U32 pair_rows(Matrix<Word> rows, int64_t channel) {
    const auto widened = [&](int64_t row) {
      return load_widened(reinterpret_cast<const uint16_t*>(rows[row]) + channel);
    };
    return widened(0) | widened(1) << 16;
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
