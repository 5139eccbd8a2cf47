#include "ctc/numbers.cl"
#include "ctc/plan.cl"

// The logits of a member's next slots, with -inf for those past the last.
INLINE void load_slots(float* values, Heads logits, Teammate mate, const global int* classes, int first,
                       int step, int slots) {
  int indices[IN_FLIGHT];
  UNROLL for (int own = 0; own < IN_FLIGHT; ++own) {
    indices[own] = first + own * step < slots ? classes[first + own * step] : -1;
  }
  UNROLL for (int own = 0; own < IN_FLIGHT; ++own) {
    values[own] = indices[own] >= 0 ? logit_at(logits, mate.item, mate.frame, indices[own]) : -INFINITY;
  }
}

// A team to a frame of an item, padding included. The reference is the greatest logit in a slot, and all of
// the occupancy starts with the blank.
kernel GROUP_OF(GROUP) void gather_emissions(WORKSPACE, int team, HEADS(logits)) {
  local float scratch[GROUP];
  const Heads logits = AS_HEADS(logits);
  const Teammate mate = join_team(plan, team);
  const Item item = ITEMS[mate.item];
  const bool is_own = mate.frame < item.frames;
  const int slots = mate.frame < padded_chunks(item.frames) * CHUNK_FRAMES ? item.slots : 0;
  const global int* classes = ARRAY(int, slot_classes) + mate.item * plan.slots;

  // The second pass runs the other way, and starts with the values that the first ended with.
  float values[IN_FLIGHT];
  float reference = -INFINITY;
  int first = mate.member;
  for (; first < slots; first += IN_FLIGHT * team) {
    load_slots(values, logits, mate, classes, first, team, is_own ? slots : 0);
    UNROLL for (int own = 0; own < IN_FLIGHT; ++own) reference = fmax(reference, values[own]);
  }
  reference = group_max(reference, team, scratch);
  if (reference == -INFINITY) reference = 0;
  if (is_own && mate.member == 0) ARRAY(float, references)[mate.item * plan.frames + mate.frame] = reference;

  const long row = slots_row(plan, mate.item, mate.frame);
  for (first -= IN_FLIGHT * team; first >= 0; first -= IN_FLIGHT * team) {
    UNROLL for (int own = 0; own < IN_FLIGHT; ++own) {
      const int slot = first + own * team;
      if (slot >= slots) break;
      const Scaled emission = !is_own && slot == 0 ? SCALED_ONE : scaled_exp(values[own], reference);
      ARRAY(Scaled, emissions)[row + slot] = emission;
      if (plan.directions == 2) ARRAY(int, occupancies)[row + slot] = slot == 0 ? 1 << OCCUPANCY_BITS : 0;
    }
    if (first >= IN_FLIGHT * team) {
      load_slots(values, logits, mate, classes, first - IN_FLIGHT * team, team, is_own ? slots : 0);
    }
  }
}
