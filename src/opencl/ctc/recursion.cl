// The recursion of the loss: first through all frames, for a checkpoint after each chunk, and then again for
// all chunks at once, in both directions, for the occupancies.
//
// The backward direction is the forward one on reversed frames and labels.
#include "ctc/numbers.cl"
#include "ctc/plan.cl"

// The neighbouring pairs that a work-item holds, each with the blank's state low and the label's high. One
// that the item lacks takes the blank's emissions: before the first pair it stays zero, and after the last
// nothing hears from it.
typedef struct {
  int4 states[ITEM_PAIRS];
  int slots[ITEM_PAIRS];
  bool may_skip[ITEM_PAIRS];  // The label before it can lead here without a blank.
  bool may_stay;
} OwnPairs;

typedef struct {
  Scaled blank;
  Scaled labels[ITEM_PAIRS];
} Emissions;

// One direction of an item.
typedef struct {
  global int4* checkpoints;
  const global int* slot_of;
  int pairs, labels;
  bool is_backward, merge;
} Lattice;

#define LATTICE(item, labels, is_backward, merge)                                               \
  ((Lattice){ARRAY(int4, checkpoints) +                                                         \
                 ((item)*plan.directions + (is_backward)) * plan.checkpoints_kept * plan.pairs, \
             ARRAY(int, slot_of_label) + (item) * (plan.pairs - 1), plan.pairs, labels, is_backward, merge})

INLINE int slot_of_pair(Lattice lattice, int pair) {
  if (pair < 0 || pair >= lattice.labels) return 0;
  return lattice.slot_of[lattice.is_backward ? lattice.labels - 1 - pair : pair];
}

// A negative checkpoint stands for the start, where all probability is in the first blank. It has no branch:
// PoCL 3.1 miscompiles one here that is taken again after a barrier.
INLINE int4 states_of(Lattice lattice, long checkpoint, int pair) {
  const int nearest = clamp(pair, 0, lattice.labels);
  const int4 stored = lattice.checkpoints[max(checkpoint, 0L) * lattice.pairs + nearest];
  const int4 initial = (int4)(pair == 0 ? SCALED_ONE : SCALED_ZERO, SCALED_ZERO);
  return select(initial, stored, (int4)(-((checkpoint >= 0) & (pair == nearest))));
}

// The greatest exponent in `count` pairs of a checkpoint.
INLINE int top_exponent(Lattice lattice, long checkpoint, int first, int count) {
  int2 top = ZERO_EXPONENT;
  UNROLL for (int index = 0; index < count; ++index) {
    top = max(top, states_of(lattice, checkpoint, first + index).yw);
  }
  return max(top.x, top.y);
}

INLINE OwnPairs load_pairs(Lattice lattice, long checkpoint, int first) {
  OwnPairs own;
  own.may_stay = lattice.merge;
  UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
    const int pair = first + index;
    own.states[index] = states_of(lattice, checkpoint, pair);
    own.slots[index] = slot_of_pair(lattice, pair);
    own.may_skip[index] = !lattice.merge || own.slots[index] != slot_of_pair(lattice, pair - 1);
  }
  return own;
}

// A chunk's emissions, from rows that are `step` apart.
INLINE void fetch(Emissions* chunk, const OwnPairs* own, const global Scaled* row, int step) {
  UNROLL for (int frame = 0; frame < CHUNK_FRAMES; ++frame, row += step) {
    chunk[frame].blank = row[0];
    UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
      chunk[frame].labels[index] = row[own->slots[index]];
    }
  }
}

// Takes the group through one frame. `place` is this work-item's in the order of the pairs, and frames in a
// row use different `edges`. `inflows` receives the labels' new states without their emissions.
INLINE void advance(OwnPairs* own, Emissions emissions, local Scaled* edges, int place, Scaled* inflows) {
  edges[place] = own->states[ITEM_PAIRS - 1].hi;
  sync_group();
  Scaled before = edges[max(place - 1, 0)];
  if (place == 0) before.y = ZERO_EXPONENT;
  UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
    const int4 old = own->states[index];
    const Scaled entering = plus(old.lo, before);
    const Scaled staying = (Scaled)(old.z, own->may_stay ? old.w : ZERO_EXPONENT);
    inflows[index] = plus(staying, own->may_skip[index] ? entering : old.lo);
    own->states[index] =
        (int4)(times(entering, emissions.blank), times(inflows[index], emissions.labels[index]));
    before = old.hi;
  }
}

// A group to a tile of one direction of an item, for the frames of one span.
kernel void sweep(WORKSPACE, int merge, int span) {
  local Scaled edges[2][GROUP];
  const int tile = get_group_id(0) % plan.tiles;
  const bool is_backward = get_group_id(0) / plan.tiles % plan.directions == 1;
  const long item_index = get_group_id(0) / plan.tiles / plan.directions;
  const Item item = ITEMS[item_index];
  const int chunks = padded_chunks(item.frames);
  const int begin = span * (plan.span / CHUNK_FRAMES);
  const int end = min(begin + plan.span / CHUNK_FRAMES, chunks);
  if (item.status != kFeasible || begin >= end || first_owned(plan, tile) > item.labels) return;

  const int first = tile_first(plan, tile) + get_local_id(0) * ITEM_PAIRS;
  const bool is_owner = first >= first_owned(plan, tile);
  const bool keeps_all = plan.directions == 2;
  const Lattice lattice = LATTICE(item_index, item.labels, is_backward, merge);
  OwnPairs own = load_pairs(lattice, keeps_all ? begin - 1 : (span - 1) % 2, first);
  const int step = is_backward ? -plan.slots : plan.slots;
  const global Scaled* rows =
      ARRAY(Scaled, emissions) + slots_row(plan, item_index, is_backward ? chunks * CHUNK_FRAMES - 1 : 0);

  // Each chunk's emissions arrive while the one before it runs.
  Emissions next[CHUNK_FRAMES];
  fetch(next, &own, rows + (long)begin * CHUNK_FRAMES * step, step);
  for (int chunk = begin; chunk < end; ++chunk) {
    Emissions emissions[CHUNK_FRAMES];
    UNROLL for (int frame = 0; frame < CHUNK_FRAMES; ++frame) emissions[frame] = next[frame];
    fetch(next, &own, rows + (long)min(chunk + 1, end - 1) * CHUNK_FRAMES * step, step);
    UNROLL_ON_GPUS for (int frame = 0; frame < CHUNK_FRAMES; ++frame) {
      Scaled inflows[ITEM_PAIRS];
      advance(&own, emissions[frame], edges[frame % 2], get_local_id(0), inflows);
    }
    UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
      const int4 states = (int4)(normalised(own.states[index].lo), normalised(own.states[index].hi));
      own.states[index] = states;
      if (is_owner && first + index <= item.labels && (keeps_all || chunk == end - 1)) {
        lattice.checkpoints[(long)(keeps_all ? chunk : span % 2) * plan.pairs + first + index] = states;
      }
    }
  }
  UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
    if (!is_backward && is_owner && end == chunks && first + index == item.labels) {
      ARRAY(Scaled, totals)[item_index] = own.states[index].lo;
    }
  }
}

// A group follows the paths that enter a chunk in its first `entry_pairs`. They cannot leave it before the
// frame after the chunk, and the shares of different groups add up.
kernel GROUP_OF(SMALL_GROUP) void find_occupancies(WORKSPACE, int merge, int tiles, int entry_pairs) {
  local Scaled edges[2][SMALL_GROUP];
  local int taken[CHUNK_FRAMES];  // From the blank.
  local float scratch[SMALL_GROUP];
  const int place = get_local_id(0);
  const long item_index = get_group_id(0) / tiles / plan.chunks;
  const int chunk = get_group_id(0) / tiles % plan.chunks;
  const int first_entry = get_group_id(0) % tiles * entry_pairs;
  const Item item = ITEMS[item_index];
  const Scaled total = ARRAY(Scaled, totals)[item_index];
  if (chunk * CHUNK_FRAMES >= item.frames || first_entry >= item.labels || is_zero(total)) return;
  if (place < CHUNK_FRAMES) taken[place] = 0;

  // A work-item has the same labels in both directions, in opposite orders.
  const int first = first_entry + place * ITEM_PAIRS;
  const int first_backward = item.labels - first - ITEM_PAIRS;
  const int chunk_backward = padded_chunks(item.frames) - 1 - chunk;
  const Lattice forward_lattice = LATTICE(item_index, item.labels, false, merge);
  const Lattice backward_lattice = LATTICE(item_index, item.labels, true, merge);

  // Most tiles are far from all likely paths. Fewer than 2^10 steps lead into one, each with mantissas below
  // 2, so at this bound all of its shares would round to 0.
  const int bound = top_exponent(forward_lattice, chunk - 1, first, ITEM_PAIRS) +
                    top_exponent(backward_lattice, chunk_backward, first_backward - 1, ITEM_PAIRS + 2) -
                    total.y + OCCUPANCY_BITS;
  if (group_max(bound, SMALL_GROUP, scratch) < -13) return;

  OwnPairs forward = load_pairs(forward_lattice, chunk - 1, first);
  OwnPairs backward = load_pairs(backward_lattice, chunk_backward - 1, first_backward);
  UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
    if (first + index >= first_entry + entry_pairs) forward.states[index] = (int4)(SCALED_ZERO, SCALED_ZERO);
  }
  const long first_row = slots_row(plan, item_index, chunk * CHUNK_FRAMES);
  Emissions emissions[CHUNK_FRAMES];
  fetch(emissions, &forward, ARRAY(Scaled, emissions) + first_row, plan.slots);

  Scaled inflows[CHUNK_FRAMES][ITEM_PAIRS];
  UNROLL_ON_GPUS for (int frame = 0; frame < CHUNK_FRAMES; ++frame) {
    advance(&forward, emissions[frame], edges[frame % 2], place, inflows[frame]);
  }

  const float unit = 1 / mantissa(total);
  global int* occupancies = ARRAY(int, occupancies) + first_row;
  UNROLL_ON_GPUS for (int frame = CHUNK_FRAMES - 1; frame >= 0; --frame) {
    Emissions reversed = emissions[frame];
    UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
      reversed.labels[index] = emissions[frame].labels[ITEM_PAIRS - 1 - index];
    }
    Scaled unused[ITEM_PAIRS];
    advance(&backward, reversed, edges[(frame + 1) % 2], SMALL_GROUP - 1 - place, unused);
    int own_taken = 0;
    UNROLL for (int index = 0; index < ITEM_PAIRS; ++index) {
      const Scaled both = times(inflows[frame][index], backward.states[ITEM_PAIRS - 1 - index].hi);
      const int exponent = max(both.y - total.y + OCCUPANCY_BITS, -80);
      const int share = convert_int_rte(shifted(as_int(mantissa(both) * unit), exponent));
      if (share != 0) atomic_add(occupancies + (long)frame * plan.slots + forward.slots[index], share);
      own_taken += share;
    }
    if (own_taken != 0) atomic_add(&taken[frame], own_taken);
  }
  sync_group();
  if (place < CHUNK_FRAMES && taken[place] != 0)
    atomic_sub(occupancies + (long)place * plan.slots, taken[place]);
}
