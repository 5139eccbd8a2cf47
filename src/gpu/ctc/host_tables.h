// The lengths and labels that a caller keeps on the host, gathered so that they travel together.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/ctc_problem.h"
#include "backend/workspace.h"

namespace seqkern::gpu {

class HostTables {
 public:
  // Takes room for the values, as i32, and points the problem's tables at that room.
  template <class Problem>
  HostTables(Problem& problem, WorkspaceCarver& carver) {
    std::array<IntegerTable*, kMost> tables{&problem.input_lengths};
    if constexpr (requires { problem.targets; }) {
      tables = {tables[0], &problem.targets.values, &problem.targets.lengths, &problem.targets.indices};
    }
    for (int index = 0; index < kMost; ++index) {
      const IntegerTable* table = tables[index];
      if (table && *table && table->elements.on_host) sources_[index] = *table;
      count_ += size(sources_[index]);
    }
    destination_ = carver.take<int32_t>(count_);
    int32_t* next = destination_;
    for (int index = 0; destination_ && index < kMost; ++index) {
      const IntegerTable& source = sources_[index];
      if (source)
        *tables[index] = {{next, DType::kI32, false, 1}, source.rows, source.columns, source.columns, 1};
      next += size(source);
    }
  }

  int64_t count() const { return count_; }
  int32_t* destination() const { return destination_; }

  // The value that belongs at destination()[index].
  int32_t operator[](int64_t index) const {
    const IntegerTable* table = sources_.data();
    for (; index >= size(*table); ++table) index -= size(*table);
    const int64_t value = table->at(index / table->columns, index % table->columns);
    return static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
  }

 private:
  static constexpr int kMost = 4;

  static int64_t size(const IntegerTable& table) { return table.rows * table.columns; }

  std::array<IntegerTable, kMost> sources_{};
  int64_t count_ = 0;
  int32_t* destination_ = nullptr;
};

}  // namespace seqkern::gpu
