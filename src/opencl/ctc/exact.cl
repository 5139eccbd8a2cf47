// The recursion for an item that is out of range, which backend/ctc_exact.h describes. A whole group makes
// each call. For any other item it makes them with no frames, so that no barrier lies in a branch.
#include "ctc/fixed_log.cl"
#include "ctc/plan.cl"

typedef struct {
  FixedLog blank, label;
} ExactPair;

typedef struct {
  long index;
  int frames, labels, blank;
  bool merge, sums;  // Without `sums` it follows the best path.
  Heads logits;
  const global int* classes;
  global ExactPair* memory;
} ExactItem;

#define EXACT_ITEM(index, frames, merge, sums)                                                \
  ((ExactItem){index, frames, ITEMS[index].labels, plan.blank, merge, sums, AS_HEADS(logits), \
               ARRAY(int, labels) + (index) * (plan.pairs - 1),                               \
               ARRAY(ExactPair, checkpoints) + (index)*plan.exact_rows * plan.pairs})

// The paths into a pair before its next logits, and the shares of those that are new to each state.
typedef struct {
  ExactPair states;
  float blank_share, label_share;
} Arrival;

INLINE int exact_class(ExactItem item, int pair) {
  return pair >= 0 && pair < item.labels ? item.classes[pair] : item.blank;
}

INLINE bool may_skip_to(ExactItem item, int pair) {
  return !item.merge || exact_class(item, pair) != exact_class(item, pair - 1);
}

INLINE global ExactPair* exact_row(ExactItem item, int time) {
  return item.memory + (32 - clz(time & -time)) * (item.labels + 1L);
}

INLINE ExactPair exact_states(ExactItem item, int time, int pair) {
  if (time > 0 && pair >= 0) return exact_row(item, time)[pair];
  const ExactPair initial = {pair == 0 ? FIXED_ZERO : NEVER, NEVER};
  return initial;
}

OUT_OF_LINE Arrival arrive(ExactItem item, int time, int pair) {
  const ExactPair old = exact_states(item, time, pair);
  Arrival next = {{old.blank, item.merge ? old.label : NEVER}, 0, 0};
  next.blank_share = join(&next.states.blank, exact_states(item, time, pair - 1).label, item.sums);
  next.label_share =
      join(&next.states.label, may_skip_to(item, pair) ? next.states.blank : old.blank, item.sums);
  return next;
}

// Takes the states that can lead to the pairs from `lowest` to `highest` through the frames [begin, end).
INLINE void advance_exactly(ExactItem item, int begin, int end, int lowest, int highest) {
  for (int frame = begin; frame < end; ++frame) {
    for (int pair = max(lowest - (end - 1 - frame), 0) + get_local_id(0); pair <= highest; pair += GROUP) {
      const ExactPair sum = arrive(item, frame, pair).states;
      const ExactPair next = {
          fixed_sum(sum.blank, fixed_log(logit_at(item.logits, item.index, frame, item.blank))),
          fixed_sum(sum.label, fixed_log(logit_at(item.logits, item.index, frame, exact_class(item, pair))))};
      exact_row(item, frame + 1)[pair] = next;
    }
    sync_global();
  }
}

// The log of the sum over all paths, or the best one's score.
INLINE FixedLog join_paths(ExactItem item) {
  advance_exactly(item, 0, item.frames, 0, item.labels);
  return item.frames > 0 ? arrive(item, item.frames, item.labels).states.blank : NEVER;
}

// In fixed point, so that the occupancies still add up to 1 after any number of frames.
INLINE int part_of(int occupancy, float share) {
  const long product = occupancy * convert_long_rte(share * (1 << OCCUPANCY_BITS));
  return (product + (1 << (OCCUPANCY_BITS - 1))) >> OCCUPANCY_BITS;
}

// After `join_paths`. Moves the labels' shares of each frame's occupancy from the blank's slot to their own.
INLINE void move_exact_occupancies(ExactItem item, const global int* slot_of, global int* occupancies,
                                   int slots) {
  typedef struct {
    int blank, label, handed_down;
  } Held;
  global Held* held = (global Held*)item.memory;
  for (int pair = get_local_id(0); pair <= item.labels && item.frames > 0; pair += GROUP) {
    const Held last = {(pair == item.labels) << OCCUPANCY_BITS, 0, 0};
    held[pair] = last;
  }
  sync_global();
  int lowest = item.labels;  // Of the pairs that hold any.
  int highest = item.labels;
  for (int time = item.frames; time > 0; --time) {
    for (int pair = lowest + get_local_id(0); pair <= highest; pair += GROUP) {
      const Held old = held[pair];
      const Arrival arrival = arrive(item, time, pair);
      const int entered = part_of(old.label, arrival.label_share);
      const int handed_down =
          part_of(old.blank + (may_skip_to(item, pair) ? entered : 0), arrival.blank_share);
      const Held next = {old.blank + entered - handed_down, old.label - entered, handed_down};
      held[pair] = next;
    }
    sync_global();
    lowest = max(lowest - 1, 0);
    global int* row = occupancies + (time - 1L) * slots;
    for (int pair = lowest + get_local_id(0); pair <= highest; pair += GROUP) {
      const int share = held[pair].label += pair < highest ? held[pair + 1].handed_down : 0;
      if (share == 0) continue;
      atomic_add(row + slot_of[pair], share);
      atomic_sub(row, share);
    }
    sync_global();
    while (lowest < highest && held[highest].blank + held[highest].label == 0) --highest;
    while (lowest < highest && held[lowest].blank + held[lowest].label == 0) ++lowest;
    sync_global();
    advance_exactly(item, time & (time - 1), time - 1, lowest - 1, highest);
  }
}

// After `join_paths`.
INLINE void trace_exact_path(ExactItem item, Heads path) {
  int pair = item.labels;
  bool is_label = false;
  for (int time = item.frames; time > 0; --time) {
    const Arrival arrival = arrive(item, time, pair);
    const bool may_go_down = !is_label || (arrival.label_share > 0 && may_skip_to(item, pair));
    const bool goes_down = may_go_down && arrival.blank_share > 0;
    is_label = goes_down || (is_label && arrival.label_share == 0);
    pair -= goes_down;
    if (get_local_id(0) == 0)
      *class_at(path, item.index, time - 1) = is_label ? exact_class(item, pair) : item.blank;
    sync_global();
    advance_exactly(item, time & (time - 1), time - 1, pair - 1, pair);
  }
}
