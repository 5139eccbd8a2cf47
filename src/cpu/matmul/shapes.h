// Which kernel a product suits, which way round it is taken, and how its sum is cut into blocks.
#pragma once

#include "backend/matmul_problem.h"
#include "core/integers.h"
#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline double multiplications(const MatmulProblem& problem) {
  return static_cast<double>(problem.batches.count() * problem.m.size * problem.n.size) *
         static_cast<double>(problem.sums.count() * greater(problem.k.size, 1));
}

inline bool scales_by(const MatmulProblem& problem, ScaledAxis axis) {
  return problem.scales && problem.scaled_axis == axis;
}

// How many batch items use each matrix of y.
inline int64_t sharers_of_y(const MatmulProblem& problem) {
  int64_t count = 1;
  for (const MatmulAxis& axis : problem.batches.axes) count *= axis.stride.y == 0 ? axis.size : 1;
  return count;
}

// Makes neighbours of the items that share a matrix of y.
inline MatmulProblem with_sharers_of_y_last(MatmulProblem problem) {
  const MatmulAxes batches = problem.batches;
  problem.batches.rank = 0;
  for (int shared = 0; shared < 2; ++shared) {
    for (int axis = 0; axis < batches.rank; ++axis) {
      if ((batches.axes[axis].stride.y == 0) == (shared == 1))
        problem.batches.axes[problem.batches.rank++] = batches.axes[axis];
    }
  }
  return problem;
}

// Lanes run along n, which should be contiguous in the result. An unsigned operand stays on the left, where
// the instructions for bytes want it.
inline MatmulProblem for_tiles(const MatmulProblem& given) {
  const bool swaps = given.n.stride.out != 1 && given.m.stride.out == 1 && given.x_dtype != DType::kU8;
  return with_sharers_of_y_last(swaps ? given.transposed() : given);
}

// A few rows times a large transposed y, where has_few_rows does not hold, would be bound by transposing y.
// On the left it is read in place. AVX-512 gains nothing: its panels are too wide for the few.
inline MatmulProblem for_blocks(const MatmulProblem& given) {
  constexpr int64_t kMostRows = 64;
  constexpr int64_t kLeastDepth = 1024;        // To repay writing the result across its rows.
  constexpr int64_t kLeastElements = 1 << 23;  // A y that stays in the caches is transposed fast enough.
  const MatmulProblem problem = for_tiles(given);
  const bool swaps = kVectorBytes < 64 && problem.k.stride.y == 1 && problem.m.size <= kMostRows &&
                     sharers_of_y(problem) == 1 && problem.k.size >= kLeastDepth &&
                     problem.n.size >= kLeastElements / problem.k.size && problem.x_dtype != DType::kU8 &&
                     !scales_by(problem, ScaledAxis::kK);
  return swaps ? with_sharers_of_y_last(problem.transposed()) : problem;
}

// The few rows are x's, and y is what streams by.
inline MatmulProblem for_streaming(const MatmulProblem& given) {
  return given.n.size < given.m.size ? given.transposed() : given;
}

inline constexpr int64_t kMostThinRows = 4;
inline constexpr int64_t kMostSmallElements = 4096;

enum class ProductKind { kSmall, kThin, kBlocked };

inline ProductKind kind_of(const MatmulProblem& given) {
  constexpr int64_t kShortestRun = 32;
  const MatmulProblem thin = for_streaming(given);
  const bool streams = (thin.n.stride.y == 1 && thin.n.size >= kShortestRun && thin.k.size > 0) ||
                       (thin.k.stride.y == 1 && thin.k.size >= kShortestRun);
  const bool is_thin =
      streams && thin.m.size <= kMostThinRows && thin.m.size * sharers_of_y(thin) <= 2 * kMostThinRows;
  if (is_thin && thin.m.size == 1) return ProductKind::kThin;
  const auto fits = [](int64_t rows, int64_t columns) {
    return lesser(round_up(rows, 16), kMostSmallElements) *
               lesser(round_up(columns, 16), kMostSmallElements) <=
           kMostSmallElements;
  };
  const int64_t depth = greater(given.k.size, 1);
  if (given.sums.rank == 0 && fits(given.m.size, depth) && fits(depth, given.n.size) &&
      fits(given.m.size, given.n.size))
    return ProductKind::kSmall;
  return is_thin ? ProductKind::kThin : ProductKind::kBlocked;
}

// Whether a floating product suits FewRowsProduct, before any other kind.
inline bool has_few_rows(const MatmulProblem& problem, int64_t least_rows) {
  // More rows repay transposing y, and so do rows whose sums are short beside the adding up of their lanes.
  const int64_t most_rows = lesser(int64_t{3} * kVectorBytes, problem.k.size / 2);
  // Only the columns are shared out among the threads.
  const int64_t least_columns = greater(256, problem.k.size / 16);
  return problem.k.stride.y == 1 && problem.n.stride.out == 1 && problem.sums.rank == 0 &&
         !scales_by(problem, ScaledAxis::kK) && problem.k.size >= 64 && problem.n.size >= least_columns &&
         problem.m.size >= least_rows && problem.m.size * sharers_of_y(problem) <= most_rows;
}

// Cuts the sum into blocks of at most `capacity` terms: parts of k, or all of k for several items of `sums`.
// There is a block even if k is 0.
class DepthBlocks {
 public:
  struct Block {
    Range items;
    Range depth;
  };

  // Each item takes whole words of `pack` terms.
  DepthBlocks(const MatmulProblem& problem, int64_t capacity, int64_t pack)
      : depth_(problem.k.size), items_(problem.sums.count()) {
    const int64_t terms = greater(depth_, 1);
    part_ = terms <= capacity ? terms : round_up(ceil_div(terms, ceil_div(terms, capacity)), kWidestStep);
    parts_ = ceil_div(terms, part_);
    items_at_once_ = parts_ > 1 ? 1 : lesser(capacity / round_up(part_, pack), items_);
    most_words_ = items_at_once_ * ceil_div(part_, pack);
  }

  int64_t count() const { return ceil_div(items_, items_at_once_) * parts_; }
  int64_t most_words() const { return most_words_; }

  Block operator[](int64_t index) const {
    const int64_t item = index / parts_ * items_at_once_;
    const int64_t first = index % parts_ * part_;
    return {{item, lesser(item + items_at_once_, items_)}, {first, lesser(first + part_, depth_)}};
  }

 private:
  static constexpr int64_t kWidestStep = 64;  // The bytes in a row of a tile. It divides every capacity.

  int64_t depth_;
  int64_t items_;
  int64_t part_;
  int64_t parts_;
  int64_t items_at_once_;
  int64_t most_words_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
