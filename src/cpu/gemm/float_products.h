// A Products type is one way to multiply, with the packing that its operands need. This is the plain one, in
// f32 or f64, and its comments hold for all.
#pragma once

#include "core/views.h"
#include "cpu/gemm/microkernel.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class T>
struct FloatProducts {
  using Real = T;  // Of the results.
  using Word = T;  // Of the operands: kPack numbers that are neighbours along the summed dimension.
  static constexpr int64_t kPack = 1;

  // A product may round its rows and depth up to a multiple of this many numbers; the padding must be zero.
  static constexpr int64_t kStep = 1;

  // What a thread holds while it multiplies.
  struct Scope {};

  // Packs a tensor's row of `count` channels, for a product that sums over the channels.
  static void pack_row(const ConstHeadsView& view, const void* source, int64_t count, Word* target,
                       int64_t words) {
    read_row(view, source, count, target, words);
  }

  // Turns rows that pack_row made into a right operand, for a product that sums over the rows. Like the next
  // function it returns either `scratch` or its input.
  static Matrix<Word> repack_as_right(Matrix<Word> rows, int64_t /*count*/, int64_t /*channels*/,
                                      Matrix<Word> /*scratch*/) {
    return rows;
  }

  // Turns them into a left operand of such a product: a row for each channel. `scratch` is from
  // take_left_scratch, for at least as many rows.
  using Left = Transposed<Word>;
  static Left transpose_as_left(Matrix<Word> rows, int64_t /*count*/, int64_t /*channels*/,
                                Matrix<Word> /*scratch*/) {
    return {rows.data, rows.pitch};
  }
  static Matrix<Word> take_left_scratch(WorkspaceCarver& /*carver*/, int64_t /*count*/,
                                        int64_t /*channels*/) {
    return {};
  }

  // Results as operands: kPack vectors that follow each other in a row, or lie below each other in a column.
  static Vec<Word> pack_along_row(const Vec<Real> (&vectors)[kPack]) { return vectors[0]; }
  static Vec<Word> pack_along_column(const Vec<Real> (&vectors)[kPack]) { return vectors[0]; }

  template <class AnyLeft>
  static void multiply(AnyLeft a, Matrix<Word> b, Matrix<Real> c, ProductShape shape, Update update,
                       Prefetcher& ahead) {
    multiply_any_width(a, b, c, shape, update, ahead);
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
