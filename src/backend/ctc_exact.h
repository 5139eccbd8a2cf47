// CTC's recursion for the rare item that is out of the range of the fast ones, as when each of its paths
// meets a mask of -1e9. It is slow, but no logit is too large for it. opencl/ctc/exact.cl has the same.
//
// Pair i is the states of label i and of the blank before it, and time t comes after t frames. The states at
// a time are kept in the row of its lowest set bit. So those at t & (t - 1) are still there at t, and the way
// back computes each time again from there: it takes log2(T) rows. It computes only the states that can lead
// to those that hold any occupancy.
#pragma once

#include <cstdint>

#include "backend/ctc_problem.h"
#include "backend/fixed_log.h"
#include "core/integers.h"

namespace seqkern {

// An alignment whose path lies this far below its frames' greatest logits is out of range: sums in f64 would
// soon resolve less than an ordinary f32 logit does.
inline constexpr int kDeepestPath = 1 << 28;

template <class Real>
struct ExactPair {
  FixedLog<Real> blank;
  FixedLog<Real> label;
};

// The memory that an item needs, in ExactPairs for each of its pairs.
SEQKERN_INLINE int exact_rows(int64_t frames) {
  int rows = 1;  // For the occupancies.
  for (; frames > 0; frames /= 2) ++rows;
  return rows;
}

struct PairOccupancy {
  double blank;
  double label;
  double handed_down;  // To the label before.
};

// A feasible item in which no logit is NaN or +inf.
template <class Real>
struct ExactItem {
  ConstFramesView logits;
  int64_t index;
  int64_t frames;
  int64_t labels;
  const int32_t* classes;  // Of the labels.
  int32_t blank;
  bool merge_repeated;
  ExactPair<Real>* memory;
};

// A Team has `member`, `size` and `sync()`. All its members make the same calls and get the same results.
template <class Real, class Team>
class ExactLattice {
  using Log = FixedLog<Real>;
  using States = ExactPair<Real>;

 public:
  SEQKERN_INLINE ExactLattice(const ExactItem<Real>& item, const Team& team) : item_(item), team_(team) {}

  // The log of the sum over all paths, where each frame's logits count from its reference(frame).
  template <class Reference>
  SEQKERN_INLINE double sum_paths(Reference reference) const {
    advance({0, item_.frames}, all_pairs(), /*sums=*/true);
    Log total = arrive(item_.frames, item_.labels, /*sums=*/true).states.blank;
    for (int64_t frame = 0; frame < item_.frames; ++frame) total = total - Log::of(reference(frame));
    return total.rounded();
  }

  // After `sum_paths` has found any. Calls visit(frame, occupancies by pair), from the last frame on.
  template <class Visit>
  SEQKERN_INLINE void find_occupancies(Visit visit) const {
    auto* held = reinterpret_cast<PairOccupancy*>(item_.memory);
    for (int64_t pair = team_.member; pair <= item_.labels; pair += team_.size) {
      held[pair] = {pair == item_.labels ? 1.0 : 0.0, 0, 0};
    }
    team_.sync();
    const auto is_empty = [&](int64_t pair) { return held[pair].blank + held[pair].label < kNegligible; };
    Range holding{item_.labels, item_.labels + 1};
    for (int64_t time = item_.frames; time > 0; --time) {
      for (int64_t pair = holding.begin + team_.member; pair < holding.end; pair += team_.size) {
        const auto [blank, label, unused] = held[pair];
        const Arrival arrival = arrive(time, pair, /*sums=*/true);
        const double entered = label * arrival.label_share;
        const double handed_down = (may_skip(pair) ? blank + entered : blank) * arrival.blank_share;
        held[pair] = {blank + entered - handed_down, label - entered, handed_down};
      }
      team_.sync();
      holding.begin = greater(holding.begin - 1, 0);
      for (int64_t pair = holding.begin + team_.member; pair + 1 < holding.end; pair += team_.size) {
        held[pair].label += held[pair + 1].handed_down;
      }
      team_.sync();
      while (holding.size() > 1 && is_empty(holding.end - 1)) --holding.end;
      while (holding.size() > 1 && is_empty(holding.begin)) ++holding.begin;
      visit(time - 1, held);
      team_.sync();
      advance({time & (time - 1), time - 1}, {holding.begin - 1, holding.end}, /*sums=*/true);
    }
  }

  // Calls visit(frame, class) along the best path, and tells whether there is one.
  template <class Visit>
  SEQKERN_INLINE bool find_best_path(Visit visit) const {
    advance({0, item_.frames}, all_pairs(), /*sums=*/false);
    if (arrive(item_.frames, item_.labels, /*sums=*/false).states.blank.is_never()) return false;
    int64_t pair = item_.labels;
    bool is_label = false;
    for (int64_t time = item_.frames; time > 0; --time) {
      const Arrival arrival = arrive(time, pair, /*sums=*/false);
      const bool may_go_down = !is_label || (arrival.label_share > 0 && may_skip(pair));
      const bool goes_down = may_go_down && arrival.blank_share > 0;
      is_label = goes_down || (is_label && arrival.label_share == 0);
      pair -= goes_down;
      visit(time - 1, is_label ? class_of(pair) : item_.blank);
      team_.sync();
      advance({time & (time - 1), time - 1}, {pair - 1, pair + 1}, /*sums=*/false);
    }
    return true;
  }

 private:
  // Occupancy that the way back may leave behind in a pair.
  static constexpr double kNegligible = 0x1p-80;

  // The paths into a pair before its next logits, and the shares of those that are new to each state. Past
  // the last frame, all that are complete arrive in the last blank.
  struct Arrival {
    States states;
    double blank_share;
    double label_share;
  };

  SEQKERN_INLINE Range all_pairs() const { return {0, item_.labels + 1}; }

  SEQKERN_INLINE int32_t class_of(int64_t pair) const {
    return pair >= 0 && pair < item_.labels ? item_.classes[pair] : item_.blank;
  }

  SEQKERN_INLINE Log logit(int64_t frame, int64_t of_class) const {
    const ConstFramesView& logits = item_.logits;
    const VectorView elements{logits.data, logits.dtype, false, 1};
    return Log::of(elements.real(logits.offset(frame, item_.index) + of_class * logits.class_stride));
  }

  SEQKERN_INLINE bool may_skip(int64_t pair) const {
    return !item_.merge_repeated || class_of(pair) != class_of(pair - 1);
  }

  SEQKERN_INLINE States* row(int64_t time) const {
    return item_.memory + (exact_rows(time & -time) - 1) * (item_.labels + 1);
  }

  SEQKERN_INLINE States states(int64_t time, int64_t pair) const {
    if (time > 0 && pair >= 0) return row(time)[pair];
    return {pair == 0 ? Log{} : Log::never(), Log::never()};
  }

  SEQKERN_INLINE Arrival arrive(int64_t time, int64_t pair, bool sums) const {
    const States old = states(time, pair);
    States next{old.blank, item_.merge_repeated ? old.label : Log::never()};
    const double blank_share = next.blank.join(states(time, pair - 1).label, sums);
    const double label_share = next.label.join(may_skip(pair) ? next.blank : old.blank, sums);
    return {next, blank_share, label_share};
  }

  // Takes the states that can lead to the `wanted` pairs through these frames.
  SEQKERN_INLINE void advance(Range frames, Range wanted, bool sums) const {
    for (int64_t frame = frames.begin; frame < frames.end; ++frame) {
      const Log of_blank = logit(frame, item_.blank);
      const int64_t first = greater(wanted.begin - (frames.end - 1 - frame), 0);
      for (int64_t pair = first + team_.member; pair < wanted.end; pair += team_.size) {
        const States sum = arrive(frame, pair, sums).states;
        row(frame + 1)[pair] = {sum.blank + of_blank, sum.label + logit(frame, class_of(pair))};
      }
      team_.sync();
    }
  }

  ExactItem<Real> item_;
  Team team_;
};

}  // namespace seqkern
