// Numbers things that come in groups, such as the tasks of each sequence.
#pragma once

#include "backend/workspace.h"
#include "core/integers.h"

namespace seqkern::cpu::SEQKERN_ISA {

class Numbering {
 public:
  // Groups that are even all have one size, and need no table.
  Numbering(int64_t groups, bool is_even, WorkspaceCarver& carver)
      : groups_(groups), firsts_(is_even ? nullptr : carver.take<int64_t>(groups + 1)) {}

  // Call `set` for each group below this number, in rising order, before the other functions.
  int64_t distinct_groups() const { return firsts_ ? groups_ : 1; }

  void set(int64_t group, int64_t size) {
    if (!firsts_) {
      even_size_ = size;
      return;
    }
    firsts_[0] = 0;
    firsts_[group + 1] = firsts_[group] + size;
  }

  int64_t first(int64_t group) const { return firsts_ ? firsts_[group] : group * even_size_; }
  int64_t size(int64_t group) const { return first(group + 1) - first(group); }
  int64_t total() const { return first(groups_); }

  // For a number below the total.
  int64_t group_of(int64_t number) const {
    if (!firsts_) return number / even_size_;
    Range groups{0, groups_};
    while (groups.size() > 1) {
      const int64_t middle = groups.begin + groups.size() / 2;
      (firsts_[middle] <= number ? groups.begin : groups.end) = middle;
    }
    return groups.begin;
  }

 private:
  int64_t groups_;
  int64_t* firsts_;
  int64_t even_size_ = 0;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
