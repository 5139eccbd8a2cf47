// With few queries and many keys, the keys are split so that every core has work. Splits change the rounding,
// so their number follows from a sequence's own lengths, and not from the threads or from other sequences.
#pragma once

#include "cpu/attention/mask_map.h"
#include "cpu/attention/result_row.h"
#include "cpu/attention/schedule.h"

namespace seqkern::cpu::SEQKERN_ISA {

// A row that is split has a slot for each of its parts, and two for their merge. Where the slots do not
// suffice for all sequences, these go in waves.
template <class Real>
class KeySplits {
  static constexpr int64_t kMergeSlots = 2;
  static constexpr int64_t kMostBytes = 8 << 20;

 public:
  KeySplits(const AttentionProblem& problem, const Pattern& pattern, const MaskMap<Real>& map,
            int64_t panel_rows, WorkspaceCarver& carver)
      : problem_(problem),
        pattern_(pattern),
        map_(map),
        panel_rows_(panel_rows),
        padded_(round_up(problem.value_dim, kLanes<Real>)),
        most_slots_(kMostBytes / ((padded_ + 4) * static_cast<int64_t>(sizeof(Real)))),
        most_(count_for(pattern.has_even_rows() ? pattern.rows_per_unit() : 1, pattern.keys_per_query())),
        capacity_(most_ > 1 ? lesser(pattern.total_rows() * (most_ + kMergeSlots), most_slots_) : 0),
        slots_(pattern.sequences(), pattern.is_even() || capacity_ == 0, carver),
        shown_keys_(carver.take<Range>(pattern.splits_by_mask() ? pattern.sequences() : 0)),
        arrivals_(carver.take<int>(capacity_)),
        normalisers_(carver.take<Normaliser<Real>>(capacity_)),
        values_(take_dense<Real>(carver, capacity_, padded_)) {}

  int64_t most() const { return most_; }

  // The splits of the units in a wave, or fewer.
  int64_t parts_at_once() const {
    if (most_ == 1 || !pattern_.has_even_rows()) return pattern_.units();
    return capacity_ / (pattern_.rows_per_unit() * (most_ + kMergeSlots)) * (pattern_.is_even() ? most_ : 1);
  }

  // Deals the tasks, and calls run_tasks(a Range of them) for each wave.
  template <class RunTasks>
  void run(Schedule& schedule, RunTasks run_tasks) {
    schedule.deal([&](const Sequence& sequence) {
      const int64_t rows = pattern_.rows(sequence);
      if (pattern_.splits_by_mask()) shown_keys_[sequence.index] = map_.shown_span(sequence);
      const int64_t keys = clamped(visible_keys(sequence).size(), 0, pattern_.keys_per_query());
      const int64_t count = most_ > 1 && rows > 0 ? count_for(rows, keys) : 1;
      slots_.set(sequence.index, count > 1 ? pattern_.kv_heads() * rows * (count + kMergeSlots) : 0);
      return count;
    });
    for (Range wave; wave.end < pattern_.sequences();) {
      first_slot_ = slots_.first(wave.end);
      const int64_t limit = first_slot_ + capacity_;
      wave = {wave.end, limit < slots_.total() ? slots_.group_of(limit) : pattern_.sequences()};
      __builtin_memset(arrivals_, 0, (slots_.first(wave.end) - first_slot_) * sizeof(int));
      run_tasks(schedule.tasks_of(wave));
    }
  }

  Range visible_keys(const Sequence& sequence) const {
    return pattern_.splits_by_mask() ? shown_keys_[sequence.index]
                                     : sequence.keys_of_any({0, sequence.q_len});
  }

  // They are dealt out in whole tiles.
  Range keys_of(const Work& work, int64_t tile_keys) const {
    const Range keys = align_outward(visible_keys(work.sequence), tile_keys);
    const auto edge = [&](int64_t split) {
      return keys.begin + keys.size() / tile_keys * split / work.split.count * tile_keys;
    };
    return {edge(work.split.index), edge(work.split.index + 1)};
  }

  // Calls body(a list, up to a tile of its keys) with what a task will read first, if there is such a task.
  // A thread is likely to take it after the one before, so those keys are worth prefetching.
  template <class Body>
  void peek(const Schedule& schedule, int64_t task, int64_t tile_keys, Body body) const {
    if (task >= schedule.tasks()) return;
    const Work work = schedule.work(task);
    const Range keys = keys_of(work, tile_keys).intersect(visible_keys(work.sequence));
    body(pattern_.band_of(work.sequence, work.kv_head),
         Range{keys.begin, lesser(keys.begin + tile_keys, keys.end)});
  }

  // Takes a row's result over one split.
  template <class Rows>
  void put(const Rows& set, int64_t row, Split split, const Real* values, Normaliser<Real> normaliser) const {
    if (split.count == 1) return write(set, row, values, normaliser);
    const int64_t slot = slot_of(set, row, split) + split.index;
    normalisers_[slot] = normaliser;
    __builtin_memcpy(values_[slot], values, padded_ * sizeof(Real));
  }

  // Call after putting all rows of a set. Whoever brings their last parts merges them, in their own order.
  template <class Rows>
  void hand_in(const Rows& set, Split split) const {
    if (split.count == 1) return;
    if (__atomic_add_fetch(arrivals_ + slot_of(set, 0, split), 1, __ATOMIC_ACQ_REL) < split.count) return;
    for (int64_t row = 0; row < set.count; ++row) {
      const int64_t slot = slot_of(set, row, split);
      const Matrix<Real> parts = values_.from(slot);
      const Normaliser<Real> total = merge_parts(
          split.count, [&](int64_t part) { return normalisers_[slot + part]; },
          [&](int64_t part) { return parts[part]; }, parts.from(split.count), padded_);
      write(set, row, parts[split.count], total);
    }
  }

 private:
  template <class Rows>
  int64_t slot_of(const Rows& set, int64_t row, Split split) const {
    return slots_.first(set.sequence.index) - first_slot_ +
           (set.first_id + row) * (split.count + kMergeSlots);
  }

  template <class Rows>
  void write(const Rows& set, int64_t row, const Real* values, Normaliser<Real> normaliser) const {
    write_result(problem_, set.sequence.q_origin, set.head[row], set.query[row], values, normaliser,
                 sink_of<Real>(problem_, set, row));
  }

  // For the rows of one key head. It never falls with more keys or fewer rows.
  //
  // A large batch pays for splits that it does not need, and pays by the row. So they are short only for few
  // rows and to reach the first 32 tasks, and never shorter than the rows are many.
  int64_t count_for(int64_t rows, int64_t keys) const {
    const auto to_reach = [&](int64_t tasks, int64_t fewest_keys) {
      return lesser(tasks / (pattern_.kv_heads() * ceil_div(rows, panel_rows_)),
                    keys / greater(fewest_keys, rows));
    };
    const int64_t wanted = greater(to_reach(32, rows > 32 ? 1024 : 512), to_reach(64, 2048));
    return greater(lesser(wanted, most_slots_ / (pattern_.kv_heads() * rows) - kMergeSlots), 1);
  }

  const AttentionProblem& problem_;
  const Pattern& pattern_;
  const MaskMap<Real>& map_;
  int64_t panel_rows_;
  int64_t padded_;
  int64_t most_slots_;
  int64_t most_;
  int64_t capacity_;
  Numbering slots_;
  Range* shown_keys_;
  int64_t first_slot_ = 0;  // Of the wave.
  int* arrivals_;           // At a set's first slot, the parts that it has.
  Normaliser<Real>* normalisers_;
  Matrix<Real> values_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
