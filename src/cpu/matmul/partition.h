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

  // Smaller tasks share out more evenly, and larger ones pack each operand less often.
  Partition balanced(int workers, int64_t packing_cost) const {
    Partition best = *this;
    for (Partition next = best; workers > 1 && next.tasks() < int64_t{32} * workers && next.halve();) {
      if (next.time(workers, packing_cost) < best.time(workers, packing_cost)) best = next;
    }
    return best;
  }

 private:
  // Cores differ in speed, so that even tasks that divide evenly end about half a task apart.
  double time(int workers, int64_t packing_cost) const {
    const auto height = static_cast<double>(rows.most_size());
    const auto width = static_cast<double>(columns.most_size());
    return (static_cast<double>(ceil_div(tasks(), workers)) + 0.3) *
           (height * width + static_cast<double>(packing_cost) * (height + width));
  }

  bool halve() {
    const bool by_rows =
        rows.parts < rows.units && (rows.most_size() > columns.most_size() || columns.parts == columns.units);
    Side& side = by_rows ? rows : columns;
    if (side.parts == side.units) return false;
    side.parts = lesser(2 * side.parts, side.units);
    return true;
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
