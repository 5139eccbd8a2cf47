// With few queries and many keys, the keys are split so that every core has work. The number of splits
// follows from the lengths alone, and not from the threads, since it changes the rounding.
#pragma once

#include "cpu/attention/result_row.h"
#include "cpu/attention/schedule.h"
#include "cpu/attention/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

// A row that is split has a slot for each of its parts, and two for their merge.
template <class Real>
class KeySplits {
  static constexpr int64_t kEnoughTasks = 64;
  static constexpr int64_t kFewestKeys = 512;  // In a split, for its merge to cost little.
  static constexpr int64_t kMergeSlots = 2;

 public:
  KeySplits(const AttentionProblem& problem, const Pattern& pattern, int64_t panel_rows,
            WorkspaceCarver& carver)
      : problem_(problem),
        pattern_(pattern),
        panel_rows_(panel_rows),
        padded_(round_up(problem.value_dim, kLanes<Real>)),
        most_(lesser(kEnoughTasks / (pattern.is_even() ? pattern.most_tasks(panel_rows) : pattern.kv_heads()),
                     pattern.keys_per_query() / kFewestKeys)),
        capacity_(most_ > 1 ? slots_wanted() : 0),
        slots_(pattern.sequences(), pattern.is_even() || capacity_ == 0, carver),
        arrivals_(carver.take<int>(capacity_)),
        normalisers_(carver.take<Normaliser<Real>>(capacity_)),
        values_(take_dense<Real>(carver, capacity_, padded_)) {}

  int64_t most() const { return greater(most_, 1); }

  // Call before the functions below. Each sequence gets a share of enough tasks, by the keys that it has.
  void deal() {
    if (capacity_ == 0) return;
    const int64_t counted = pattern_.is_even() ? 1 : pattern_.sequences();
    const int64_t alike = pattern_.sequences() / counted;
    double all_keys = 0;  // Once for each panel.
    for (int64_t index = 0; index < counted; ++index) {
      const Sequence sequence = pattern_.sequence(index);
      const int64_t panels =
          alike * pattern_.kv_heads() * ceil_div(pattern_.most_rows(sequence), panel_rows_);
      all_keys += static_cast<double>(panels) * static_cast<double>(pattern_.keys_per_query(sequence));
    }
    int64_t room = capacity_ / alike;
    slots_.count([&](int64_t index) -> int64_t {
      const Sequence sequence = pattern_.sequence(index);
      const int64_t rows = rows_of(sequence);
      const int64_t keys = pattern_.keys_per_query(sequence);
      if (rows == 0 || keys == 0) return 0;
      const auto share = static_cast<int64_t>(static_cast<double>(kEnoughTasks * keys) / all_keys);
      const int64_t count = lesser(lesser(share, keys / kFewestKeys), room / rows - kMergeSlots);
      const int64_t slots = count > 1 ? rows * (count + kMergeSlots) : 0;
      room -= slots;
      return slots;
    });
    __builtin_memset(arrivals_, 0, slots_.total() * sizeof(int));
  }

  int64_t count(const Sequence& sequence) const {
    const int64_t slots = slots_.size(sequence.index);
    return slots == 0 ? 1 : slots / rows_of(sequence) - kMergeSlots;
  }

  // A sequence's visible keys are dealt out in whole tiles.
  static Range keys_of(const Work& work, int64_t tile_keys) {
    const Range keys = align_outward(work.sequence.keys_of_any({0, work.sequence.q_len}), tile_keys);
    const auto edge = [&](int64_t split) {
      return keys.begin + keys.size() / tile_keys * split / work.split.count * tile_keys;
    };
    return {edge(work.split.index), edge(work.split.index + 1)};
  }

  // Takes a row's result over one split. Whoever brings a row's last part merges them, in their own order.
  template <class Rows>
  void put(const Rows& set, int64_t index, Split split, const Real* values,
           Normaliser<Real> normaliser) const {
    if (split.count > 1) {
      const int64_t slot =
          slots_.first(set.sequence.index) + (set.first_id + index) * (split.count + kMergeSlots);
      Normaliser<Real>* normalisers = normalisers_ + slot;
      const Matrix<Real> parts = values_.from(slot);
      normalisers[split.index] = normaliser;
      __builtin_memcpy(parts[split.index], values, padded_ * sizeof(Real));
      if (__atomic_add_fetch(arrivals_ + slot, 1, __ATOMIC_ACQ_REL) < split.count) return;
      normaliser = merge_parts(
          split.count, [&](int64_t part) { return normalisers[part]; },
          [&](int64_t part) { return parts[part]; }, parts.from(split.count), padded_);
      values = parts[split.count];
    }
    write_result(problem_, set.sequence.q_origin, set.head[index], set.query[index], values, normaliser);
  }

 private:
  int64_t rows_of(const Sequence& sequence) const {
    return pattern_.kv_heads() * pattern_.most_rows(sequence);
  }

  int64_t slots_wanted() const {
    constexpr int64_t kMostBytes = 8 << 20;
    const int64_t slot_bytes = (padded_ + 4) * static_cast<int64_t>(sizeof(Real));
    // The parts of all split rows fill no more than enough panels, and outnumber the slots for merging.
    return lesser(lesser(pattern_.total_rows() * (most_ + kMergeSlots), 2 * kEnoughTasks * panel_rows_),
                  kMostBytes / slot_bytes);
  }

  const AttentionProblem& problem_;
  const Pattern& pattern_;
  int64_t panel_rows_;
  int64_t padded_;
  int64_t most_;
  int64_t capacity_;
  Numbering slots_;
  int* arrivals_;  // At a row's first slot, the parts that it has.
  Normaliser<Real>* normalisers_;
  Matrix<Real> values_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
