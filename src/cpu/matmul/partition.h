// Divides a blocked product's result among tasks. That changes the order of no sum, and so may follow the
// number of threads and the size of the caches.
#pragma once

#include "core/integers.h"

namespace seqkern::cpu::SEQKERN_ISA {

// One side of the result, in units that are not divided.
struct Side {
  int64_t units;
  int64_t unit_size;
  int64_t parts;

  int64_t most_units() const { return ceil_div(units, parts); }
  int64_t most_size() const { return most_units() * unit_size; }
  Range part(int64_t index) const {
    const auto begin = [&](int64_t part) { return part * (units / parts) + lesser(part, units % parts); };
    return {begin(index), begin(index + 1)};
  }
};

struct Partition {
  int64_t products;  // Each is divided in the same way.
  Side rows;
  Side columns;

  int64_t tasks() const { return products * rows.parts * columns.parts; }

  // Divides the rows, and perhaps the columns further, so that no task has more than `most_sums` elements if
  // it can be helped. Smaller tasks share out more evenly, and larger ones pack each operand less often.
  Partition balanced(int workers, int64_t most_sums, int64_t packing_cost) const {
    Partition best = *this;
    double least = __builtin_inf();
    // Shorter rows of the result stream to memory less well, so each halving must gain more than this.
    constexpr double kNarrowingCost = 1.03;
    double penalty = 1;
    for (Partition next = *this;; next.columns.parts = lesser(2 * next.columns.parts, columns.units)) {
      const int64_t others = products * next.columns.parts;
      const int64_t fewest =
          ceil_div(rows.units, greater(most_sums / (rows.unit_size * next.columns.most_size()), 1));
      const int64_t first_round = ceil_div(others * fewest, workers);
      for (int64_t rounds = first_round; rounds < first_round + 4; ++rounds) {
        next.rows.parts = clamped(rounds * workers / others, fewest, rows.units);
        const double estimate = penalty * next.time(workers, packing_cost);
        if (estimate >= least) continue;
        best = next;
        least = estimate;
      }
      if (next.columns.parts == columns.units) return best;
      penalty *= kNarrowingCost;
    }
  }

 private:
  // Cores differ in speed, so even equal tasks do not end together. Rows pack at half the cost.
  double time(int workers, int64_t packing_cost) const {
    const auto height = static_cast<double>(rows.most_size());
    const auto width = static_cast<double>(columns.most_size());
    return (static_cast<double>(ceil_div(tasks(), workers)) + (workers > 1 ? 0.25 : 0)) *
           (height * width + static_cast<double>(packing_cost) * (height / 2 + width));
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
