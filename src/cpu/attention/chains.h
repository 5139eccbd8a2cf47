// Schedules tasks that add to shared sums in a fixed order.
//
// The tasks that share a set of sums form a chain, and pass over its tiles one after another. Each worker has
// a slot: the memory of one set of sums, and a stretch of chains that use it in turn. A worker without a
// slot, or with nothing left in its own, joins the slot that is furthest behind and follows one tile behind
// the task before. So the sums have one order for any number of threads, and one chain keeps all busy.
#pragma once

#include "cpu/attention/numbering.h"
#include "cpu/threads.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Chains come in groups, one for each set of keys, with a chain for each of its heads.
struct Link {
  int64_t slot;
  int64_t ticket;  // Counts the slot's tasks.
  int64_t group;
  int64_t head;
  int64_t position;
  int64_t length;
};

struct ChainSize {
  int64_t tasks;
  int64_t tiles;
};

class Chains {
 public:
  // No chain has more than `most_tiles`. Uneven ones have about that many together, and so that the memory
  // stays linear in them, a long one among them leaves fewer slots.
  Chains(int64_t groups, int64_t heads, bool is_even, int64_t most_tiles, int workers,
         WorkspaceCarver& carver)
      : heads_(heads),
        slots_(lesser(groups * heads, workers)),
        room_(is_even ? slots_ * most_tiles
                      : greater(most_tiles, slots_ * lesser(most_tiles, ceil_div(4 * most_tiles, groups)))),
        tasks_(groups, is_even, carver),
        costs_(groups, is_even, carver),
        first_tasks_(carver.take<int64_t>(slots_ + 1)),
        claimed_(carver.take<int64_t>(slots_)),
        turnstiles_(carver.take<Turnstile>(room_)) {}

  // The tiles of all slots.
  int64_t room() const { return room_; }

  // Call before the functions below, with a function from a group to the ChainSize of each of its chains.
  // Returns the number of tasks.
  template <class SizeOf>
  int64_t deal(SizeOf size_of) {
    for (int64_t group = 0; group < tasks_.distinct_groups(); ++group) {
      const ChainSize size = size_of(group);
      tiles_ = greater(tiles_, size.tiles);
      tasks_.set(group, heads_ * size.tasks);
      costs_.set(group, heads_ * size.tasks * (size.tiles + 1));
    }
    if (tasks_.total() == 0) return 0;
    slots_ = lesser(slots_, room_ / tiles_);
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const int64_t cost = costs_.total() * slot / slots_;
      const int64_t group = costs_.group_of(cost);
      const int64_t head = (cost - costs_.first(group)) / (costs_.size(group) / heads_);
      first_tasks_[slot] = tasks_.first(group) + head * length_of(group);
    }
    first_tasks_[slots_] = tasks_.total();
    __builtin_memset(claimed_, 0, slots_ * sizeof(int64_t));
    __builtin_memset(static_cast<void*>(turnstiles_), 0, slots_ * tiles_ * sizeof(Turnstile));
    return tasks_.total();
  }

  // Of each slot.
  int64_t tiles() const { return tiles_; }

  // Returns false when no task is left. Whoever claims one must then pass every turnstile of its slot.
  bool claim(int64_t worker, Link& link) const {
    for (int64_t slot = worker;; slot = furthest_behind()) {
      if (slot < 0) return false;
      if (slot >= slots_) continue;
      const int64_t ticket = __atomic_fetch_add(claimed_ + slot, 1, __ATOMIC_RELAXED);
      if (ticket >= tasks_of(slot)) continue;
      link = link_at(slot, ticket);
      return true;
    }
  }

  // Finds the task that follows in the slot, which the same worker is likely to claim.
  bool peek_after(const Link& link, Link& next) const {
    if (link.ticket + 1 == tasks_of(link.slot)) return false;
    next = link_at(link.slot, link.ticket + 1);
    return true;
  }

  Turnstile& turnstile(const Link& link, int64_t tile) const {
    return turnstiles_[link.slot * tiles_ + tile];
  }

 private:
  int64_t length_of(int64_t group) const { return tasks_.size(group) / heads_; }
  int64_t tasks_of(int64_t slot) const { return first_tasks_[slot + 1] - first_tasks_[slot]; }

  Link link_at(int64_t slot, int64_t ticket) const {
    const int64_t group = tasks_.group_of(first_tasks_[slot] + ticket);
    const int64_t place = first_tasks_[slot] + ticket - tasks_.first(group);
    const int64_t length = length_of(group);
    return {slot, ticket, group, place / length, place % length, length};
  }

  // -1 when all are done.
  int64_t furthest_behind() const {
    int64_t found = -1;
    int64_t most_left = 0;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const int64_t left = tasks_of(slot) - __atomic_load_n(claimed_ + slot, __ATOMIC_RELAXED);
      if (left <= most_left) continue;
      most_left = left;
      found = slot;
    }
    return found;
  }

  int64_t heads_;
  int64_t slots_;
  int64_t room_;
  int64_t tiles_ = 1;
  Numbering tasks_;
  Numbering costs_;
  int64_t* first_tasks_;
  int64_t* claimed_;
  Turnstile* turnstiles_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
