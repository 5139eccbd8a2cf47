// Reads a block of x or y as words. Its lines are the rows of x or the columns of y, and k is their depth.
#pragma once

#include "backend/matmul_problem.h"
#include "cpu/gemm/matrix.h"
#include "cpu/simd/partial.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Operand {
  const char* data;
  DType dtype;
  int64_t element_size;
  int64_t lines;
  int64_t depth;
  int64_t line_stride;
  int64_t depth_stride;

  Operand at(int64_t offset) const {
    Operand moved = *this;
    moved.data += offset * element_size;
    return moved;
  }

  Operand slice(Range some_lines, Range some_depth) const {
    Operand part = at(some_lines.begin * line_stride + some_depth.begin * depth_stride);
    part.lines = some_lines.size();
    part.depth = some_depth.size();
    return part;
  }

  // Every `spacing`-th line, from `first` on.
  Operand spaced(int64_t first, int64_t spacing) const {
    Operand part = at(first * line_stride);
    part.lines = ceil_div(lines - first, spacing);
    part.line_stride *= spacing;
    return part;
  }
};

inline Operand left_operand(const MatmulProblem& problem) {
  return {static_cast<const char*>(problem.x),
          problem.x_dtype,
          size_of(problem.x_dtype),
          problem.m.size,
          problem.k.size,
          problem.m.stride.x,
          problem.k.stride.x};
}

inline Operand right_operand(const MatmulProblem& problem) {
  return {static_cast<const char*>(problem.y),
          problem.y_dtype,
          size_of(problem.y_dtype),
          problem.n.size,
          problem.k.size,
          problem.n.stride.y,
          problem.k.stride.y};
}

// What an encoding's `along` and `across` cannot serve: vectors at any stride and place, padded with zeros.
template <class Encoding, class Stored>
class Reader {
  using Word = typename Encoding::Word;
  static constexpr int64_t kPack = Encoding::kPack;
  static constexpr int64_t kWidth = kLanes<Word>;

 public:
  explicit Reader(const Operand& operand) : operand_(operand) {}

  const Stored* at(int64_t line, int64_t word) const {
    return reinterpret_cast<const Stored*>(operand_.data) + line * operand_.line_stride +
           word * kPack * operand_.depth_stride;
  }

  // The words of a line that `along` can read, and the lines that `across` can.
  int64_t whole_words() const {
    return operand_.depth_stride == 1 ? round_down(operand_.depth / kPack, kWidth) : 0;
  }
  int64_t whole_lines() const { return operand_.line_stride == 1 ? round_down(operand_.lines, kWidth) : 0; }

  [[gnu::noinline]] Vec<Word> along_edge(int64_t line, int64_t word) const {
    const int64_t count =
        line < operand_.lines ? clamped(operand_.depth - word * kPack, 0, kWidth * kPack) : 0;
    if (count == 0) return Vec<Word>{};
    Staged<Stored> staged;
    read_partial(at(line, word), operand_.depth_stride, count, staged);
    return Encoding::along(staged);
  }

  [[gnu::noinline]] Vec<Word> across_edge(int64_t line, int64_t word) const {
    if (word * kPack >= operand_.depth) return Vec<Word>{};
    Staged<Stored> staged[kPack];
    for (int64_t part = 0; part < kPack; ++part) {
      const int64_t count = word * kPack + part < operand_.depth ? lesser(operand_.lines - line, kWidth) : 0;
      read_partial(at(line, word) + (count > 0 ? part * operand_.depth_stride : 0), operand_.line_stride,
                   count, staged[part]);
    }
    return Encoding::across(&staged[0][0], kLanes<Stored>);
  }

 private:
  Operand operand_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
