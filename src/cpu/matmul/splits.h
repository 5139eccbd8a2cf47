// A small result with a long sum has too few blocks for all threads, so its depth is split too. The splits
// follow from the shape alone and are added in order, so any number of threads gives the same bits.
#pragma once

#include "cpu/matmul/results.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Sum>
class Splits {
  static constexpr int64_t kRows = 16;
  static constexpr int64_t kColumns = 256;

 public:
  // `rows` is m, or more where a microkernel writes beyond it.
  Splits(const MatmulProblem& problem, int64_t count, int64_t rows, WorkspaceCarver& carver)
      : count_(count), items_(problem.batches.count()), rows_(rows) {
    if (count > 1)
      parts_ = take_dense<Sum>(carver, count * items_ * rows, round_up(problem.n.size, kLanes<Sum>));
  }

  int64_t count() const { return count_; }
  Range share(int64_t split, int64_t blocks) const {
    return {split * blocks / count_, (split + 1) * blocks / count_};
  }

  // Where a split leaves its sums, if there are several.
  Matrix<Sum> part(int64_t split, int64_t item) const { return parts_.from((split * items_ + item) * rows_); }

  void add_up(const MatmulProblem& problem, const Threads& threads) const {
    if (count_ == 1) return;
    // Each sum comes from another core's cache, which takes as long as many multiplications.
    for_each_block(problem, threads, {kRows, kColumns, 16 * count_},
                   [&](int64_t item, Range rows, Range columns) { add_block(problem, item, rows, columns); });
  }

 private:
  void add_block(const MatmulProblem& problem, int64_t item, Range rows, Range columns) const {
    const Matrix<Sum> total = part(0, item);
    for (int64_t split = 1; split < count_; ++split) {
      const Matrix<Sum> other = part(split, item);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t column = columns.begin; column < columns.end; column += kLanes<Sum>) {
          store(&total(row, column), load(&total(row, column)) + load(&other(row, column)));
        }
      }
    }
    typename ResultWriter<Sum>::Real memory[ResultWriter<Sum>::room_for(kColumns)];
    ResultWriter<Sum> writer(problem, memory);
    writer.select(columns);
    writer.write(total.from(rows.begin, columns.begin), problem.batches.offsets(item).out, rows, columns);
  }

  int64_t count_;
  int64_t items_;
  int64_t rows_;
  Matrix<Sum> parts_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
