// Hands out the tasks of the kernels in which a task owns some queries: as many for a sequence as it needs.
#pragma once

#include "cpu/attention/numbering.h"
#include "cpu/attention/pattern.h"

namespace seqkern::cpu::SEQKERN_ISA {

// One of `count` shares of a sequence's keys.
struct Split {
  int64_t index;
  int64_t count;
};

// A block of the rows that share a key head, over one split of their keys.
struct Work {
  Sequence sequence;
  int64_t kv_head;
  int64_t block;
  Split split;
};

class Schedule {
 public:
  Schedule(const Pattern& pattern, int64_t block_rows, WorkspaceCarver& carver)
      : pattern_(pattern), block_rows_(block_rows), tasks_(pattern.sequences(), pattern.is_even(), carver) {}

  // Call before the functions below. Returns the number of tasks.
  template <class SplitsOf>
  int64_t deal(SplitsOf splits_of) {
    for (int64_t index = 0; index < tasks_.distinct_groups(); ++index) {
      const Sequence sequence = pattern_.sequence(index);
      tasks_.set(index, pattern_.kv_heads() * blocks_of(sequence) * splits_of(sequence));
    }
    return tasks_.total();
  }

  Range tasks_of(Range sequences) const {
    return {tasks_.first(sequences.begin), tasks_.first(sequences.end)};
  }

  int64_t tasks() const { return tasks_.total(); }

  // Later blocks go first, as causal ones take longest. Heads and splits follow the keys' order in memory.
  Work work(int64_t task) const {
    const int64_t index = tasks_.group_of(task);
    const Sequence sequence = pattern_.sequence(index);
    const int64_t blocks = blocks_of(sequence);
    const int64_t heads = pattern_.kv_heads();
    const int64_t splits = tasks_.size(index) / (blocks * heads);
    const int64_t place = task - tasks_.first(index);
    const int64_t part = place / blocks;
    const int64_t block = blocks - 1 - place % blocks;
    if (pattern_.has_heads_side_by_side()) return {sequence, part % heads, block, {part / heads, splits}};
    return {sequence, part / splits, block, {part % splits, splits}};
  }

 private:
  int64_t blocks_of(const Sequence& sequence) const { return ceil_div(pattern_.rows(sequence), block_rows_); }

  const Pattern& pattern_;
  int64_t block_rows_;
  Numbering tasks_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
