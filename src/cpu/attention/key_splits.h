// With few queries and many keys, the keys are split so that every core has work. The number of splits
// follows from the shape alone, since it changes the rounding.
#pragma once

#include "cpu/attention/result_row.h"
#include "cpu/attention/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class KeySplits {
 public:
  KeySplits(const AttentionProblem& problem, const Pattern& pattern, int64_t tasks_without_splits,
            WorkspaceCarver& carver)
      : problem_(problem),
        rows_(pattern.units() * pattern.rows_per_unit()),
        padded_(round_up(problem.value_dim, kLanes<Real>)) {
    constexpr int64_t kEnoughTasks = 64;
    constexpr int64_t kFewestKeys = 512;  // In a split, for its merge to cost little.
    constexpr int64_t kMostBytes = 8 << 20;
    const int64_t split_bytes = rows_ * (padded_ + 4) * static_cast<int64_t>(sizeof(Real));
    count_ = lesser(kEnoughTasks / tasks_without_splits, pattern.keys_per_query() / kFewestKeys);
    count_ = greater(lesser(count_, kMostBytes / split_bytes - 2), 1);
    if (count_ == 1) return;
    arrivals_ = carver.take<int>(rows_);
    normalisers_ = carver.take<Normaliser<Real>>(rows_, count_);
    values_ = take_dense<Real>(carver, rows_ * (count_ + 2), padded_);
  }

  int64_t count() const { return count_; }

  // An item's visible keys are dealt out in whole tiles.
  Range keys_of(const KeyPattern& pattern, int64_t split, int64_t tile_keys) const {
    const Range keys = align_outward(pattern.keys_of_any({0, problem_.q_len}), tile_keys);
    const int64_t tiles = keys.size() / tile_keys;
    return {keys.begin + tiles * split / count_ * tile_keys,
            keys.begin + tiles * (split + 1) / count_ * tile_keys};
  }

  // Call before any task.
  void reset() const {
    if (count_ > 1) __builtin_memset(arrivals_, 0, rows_ * sizeof(int));
  }

  // Takes a row's result over one split. Whoever brings a row's last part merges them, in their own order.
  template <class Rows>
  void put(const Rows& set, int64_t index, int64_t split, const Real* values,
           Normaliser<Real> normaliser) const {
    if (count_ > 1) {
      const int64_t row = set.first_id + index;
      Normaliser<Real>* normalisers = normalisers_ + row * count_;
      const Matrix<Real> parts = values_.from(row * (count_ + 2));
      normalisers[split] = normaliser;
      __builtin_memcpy(parts[split], values, padded_ * sizeof(Real));
      if (__atomic_add_fetch(arrivals_ + row, 1, __ATOMIC_ACQ_REL) < count_) return;
      normaliser = merge_parts(
          count_, [&](int64_t part) { return normalisers[part]; }, [&](int64_t part) { return parts[part]; },
          parts.from(count_), padded_);
      values = parts[count_];
    }
    write_result(problem_, set.item, set.head[index], set.query[index], values, normaliser);
  }

 private:
  const AttentionProblem& problem_;
  int64_t rows_;
  int64_t padded_;
  int64_t count_;
  int* arrivals_ = nullptr;  // The parts that each row has.
  Normaliser<Real>* normalisers_ = nullptr;
  Matrix<Real> values_;  // For each row its splits, and then two rows for their merge.
};

}  // namespace seqkern::cpu::SEQKERN_ISA
