// The part of a tile that is worth multiplying.
//
// Where the edge of a band crosses a tile, a corner of it is hidden from whole vectors of queries. With 64
// queries to a panel, those corners are an eighth of causal attention over 512 tokens.
#pragma once

#include "cpu/attention/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Stair {
  Range keys;  // Counted from the staircase's first.
  Range lanes;
};

// Cuts a panel's keys into runs, each with the lanes that see any of it.
template <class Tiles>
class Staircase {
  // Products are slow on a single vector.
  static constexpr int64_t kGroupRows = 2 * kLanes<typename Tiles::Real>;
  static constexpr int64_t kGroups = Tiles::kPanelRows / kGroupRows;
  static_assert(Tiles::kPanelRows % kGroupRows == 0);

 public:
  void assign(const RowSet<Tiles::kPanelRows>& rows, int64_t width, const KeyPattern& pattern, Range keys) {
    keys_ = keys;
    width_ = width;
    count_ = 0;
    const int64_t groups = lesser(ceil_div(rows.count, kGroupRows), kGroups);
    Range seen[kGroups];  // Both ends rise from group to group.
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t last_row = lesser((group + 1) * kGroupRows, rows.count) - 1;
      const Range any = pattern.keys_of_any({rows.query[group * kGroupRows], rows.query[last_row] + 1});
      seen[group] = {round_down(any.begin, kKeyStep<Tiles>), round_up(greater(any.end, 0), kKeyStep<Tiles>)};
    }
    Range active{0, 0};  // Of groups.
    for (int64_t key = keys.begin, end = 0; key < keys.end; key = end) {
      while (active.end < groups && seen[active.end].begin <= key) ++active.end;
      while (active.begin < active.end && seen[active.begin].end <= key) ++active.begin;
      end = active.end < groups ? lesser(keys.end, seen[active.end].begin) : keys.end;
      if (!active.empty()) end = lesser(end, seen[active.begin].end);
      stairs_[count_++] = {
          {key - keys.begin, end - keys.begin},
          {lesser(active.begin * kGroupRows, width), lesser(active.end * kGroupRows, width)}};
    }
  }

  Range keys() const { return keys_; }
  int64_t width() const { return width_; }
  const Stair* begin() const { return stairs_; }
  const Stair* end() const { return stairs_ + count_; }

 private:
  Range keys_;
  int64_t width_ = 0;
  int64_t count_ = 0;
  Stair stairs_[2 * kGroups + 1];
};

}  // namespace seqkern::cpu::SEQKERN_ISA
