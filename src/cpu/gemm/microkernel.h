// Products of matrices that are in cache, on the vector registers.
//
// The left operand's words are broadcast, so it may be row- or column-major and needs no padding. The right
// operand's rows are loaded as vectors, and 16-bit floats among them are widened on the way.
#pragma once

#include "cpu/gemm/prefetcher.h"
#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

// 6 x 4 sums, 4 vectors of the right operand and a broadcast take 29 of 32 registers; 6 x 2 take 15 of 16.
inline constexpr int kMicroRows = 6;
inline constexpr int kMicroVectors = kVectorRegisters / 8;

// The step of a product whose types tell which instruction it takes. Those of integers do not.
struct FloatStep {
  template <class Words, class Sums>
  SEQKERN_HOST_INLINE static Sums accumulate(Words a, Words b, Sums sums) {
    return multiply_add(a, b, sums);
  }
};

// Whether a step's sums start from the row that follows the right operand's last, and not from zero.
template <class Step>
inline constexpr bool kStartsFromSpareRow = false;

struct Idle {
  void operator()() const {}
};

// Until it returns false, meanwhile() is called before each turn of this many steps along the depth.
// A narrow tile moves less memory in a step, and so needs fewer turns.
inline constexpr int64_t kTurnSteps = kVectorBytes == 64 ? 16 : 64;

template <int kRows, int kVectors, class Step, class Left, class Right, class Real, class Meanwhile = Idle>
SEQKERN_HOST_INLINE void microkernel(Left a, Matrix<Right> b, Matrix<Real> c, int64_t depth, Update update,
                                     Meanwhile meanwhile = {}) {
  using Word = std::remove_cvref_t<decltype(*a.data)>;
  constexpr int64_t kWidth = kLanes<Real>;
  // Summing from zero and adding c last keeps the rounding error of long sums small.
  Vec<Real> sums[kRows][kVectors];
  unroll<kVectors>([&](int vector) {
    Vec<Real> start{};
    if constexpr (kStartsFromSpareRow<Step>) start = load(b[depth] + vector * kWidth);
    unroll<kRows>([&](int row) { sums[row][vector] = start; });
  });
  const auto add_steps = [&](int64_t first, int64_t end) {
#pragma GCC unroll 4
    for (int64_t step = first; step < end; ++step) {
      Vec<Word> right[kVectors];
      unroll<kVectors>([&](int vector) { right[vector] = load_as<Word>(b[step] + vector * kWidth); });
      unroll<kRows>([&](int row) {
        const Vec<Word> left = splat(a(row, step));
        unroll<kVectors>([&](int vector) {
          sums[row][vector] = Step::accumulate(left, right[vector], sums[row][vector]);
        });
      });
    }
  };
  if constexpr (std::is_same_v<Meanwhile, Idle>) {
    add_steps(0, depth);
  } else {
    for (int64_t first = 0, end = 0; first < depth; first = end) {
      end = meanwhile() ? lesser(first + kTurnSteps, depth) : depth;
      add_steps(first, end);
    }
  }
  const auto for_each_sum = [&](auto body) {
    unroll<kRows>([&](int row) {
      unroll<kVectors>([&](int vector) { body(c[row] + vector * kWidth, sums[row][vector]); });
    });
  };
  if (update == Update::kAdd) for_each_sum([](const Real* old, Vec<Real>& sum) { sum += load(old); });
  for_each_sum([](Real* target, Vec<Real> sum) { store(target, sum); });
}

// Listed rows get no help from the processor's own prefetching. To ask for all of them between microkernels
// would take bursts that stall.
template <int kRows, int kVectors, class Step, class Left, class Right, class Real>
[[gnu::noinline, gnu::flatten]] void fetching_microkernel(Left a, Matrix<Right> b, Matrix<Real> c,
                                                          int64_t depth, Update update, Prefetcher& ahead) {
  microkernel<kRows, kVectors, Step>(a, b, c, depth, update, [&] {
    ahead.advance(1);
    return true;
  });
}

// kRows rows of the result, in the widest pieces that fit. Few rows need width to hide the FMA's latency.
template <class Step, int kRows, int kVectors = (kRows <= 2 ? 4 : kMicroVectors), class Left, class Right,
          class Real>
[[gnu::flatten]] void multiply_strip(Left a, Matrix<Right> b, Matrix<Real> c, int64_t columns, int64_t depth,
                                     Update update, Prefetcher& ahead) {
  constexpr int64_t kWidth = kVectors * kLanes<Real>;
  int64_t column = 0;
  for (; column + kWidth <= columns; column += kWidth) {
    if constexpr (kRows == kMicroRows && kVectors == kMicroVectors) {
      if (ahead.has_listed_rows()) {
        fetching_microkernel<kRows, kVectors, Step>(a, b.from(0, column), c.from(0, column), depth, update,
                                                    ahead);
        continue;
      }
    }
    ahead.advance(kMicroVectors / 2);
    microkernel<kRows, kVectors, Step>(a, b.from(0, column), c.from(0, column), depth, update);
  }
  if constexpr (kVectors > 1) {
    if (column == columns) return;
    multiply_strip<Step, kRows, kVectors / 2>(a, b.from(0, column), c.from(0, column), columns - column,
                                              depth, update, ahead);
  }
}

// c = a b, or c += a b.
template <int kRows = kMicroRows, class Step = FloatStep, class Left, class Right, class Real>
[[gnu::noinline]] void multiply_on_vectors(Left a, Matrix<Right> b, Matrix<Real> c, ProductShape shape,
                                           Update update, Prefetcher& ahead) {
  int64_t row = 0;
  // Eight rows go as four and four, which both run at full speed, rather than as six and two.
  for (; row + kRows <= shape.rows && !(kRows > 4 && shape.rows - row == 8); row += kRows) {
    multiply_strip<Step, kRows>(a.from(row), b, c.from(row), shape.columns, shape.depth, update, ahead);
  }
  if constexpr (kRows > 1) {
    if (row == shape.rows) return;
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    multiply_on_vectors<kFewer, Step>(a.from(row), b, c.from(row),
                                      {shape.rows - row, shape.columns, shape.depth}, update, ahead);
  }
}

// The same for a result that may be a single vector wide. That takes more rows, to hide the FMA's latency.
template <class Left, class Right, class Real>
[[gnu::noinline]] void multiply_any_width(Left a, Matrix<Right> b, Matrix<Real> c, ProductShape shape,
                                          Update update, Prefetcher& ahead) {
  constexpr int kRows = 2 * kMicroRows;
  int64_t row = 0;
  for (; shape.columns == kLanes<Real> && row + kRows <= shape.rows; row += kRows) {
    ahead.advance(kMicroVectors);
    microkernel<kRows, 1, FloatStep>(a.from(row), b, c.from(row), shape.depth, update);
  }
  multiply_on_vectors(a.from(row), b, c.from(row), {shape.rows - row, shape.columns, shape.depth}, update,
                      ahead);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
