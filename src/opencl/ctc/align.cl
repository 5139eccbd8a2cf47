// The best path, by the Viterbi recursion in wide numbers.
//
// State 2i is the blank of pair i, and 2i + 1 its label. A choice is how many states back the best path came
// from: two bits for the blank, then two for the label.
#include "ctc/numbers.cl"
#include "ctc/plan.cl"

#define NO_SCORE ((float2)(-INFINITY, 0))

typedef struct {
  long index;
  Item item;
  Heads logits;
  const global int* labels;
  const global float* maxima;
  global float4* checkpoints;  // A pair has the blank's score low, and the label's high.
} Alignment;

#define ALIGNMENT(index)                                                                               \
  ((Alignment){index, ITEMS[index], AS_HEADS(logits), ARRAY(int, labels) + (index) * (plan.pairs - 1), \
               ARRAY(float, references) + (index)*plan.frames,                                         \
               ARRAY(float4, checkpoints) + (index)*plan.checkpoints_kept * plan.pairs})

INLINE int label_of(Plan plan, Alignment alignment, int pair) {
  return pair >= 0 && pair < alignment.item.labels ? alignment.labels[pair] : plan.blank;
}

INLINE int frames_in(Plan plan, Item item, int span) {
  return min(item.frames - span * plan.span, plan.span);
}

// Takes one pair through a frame, and returns its choices.
INLINE uint choose(float4* scores, float2 before, bool may_skip, float2 of_blank, float2 of_label) {
  const float4 old = *scores;
  const bool leaves_before = wide_greater(before, old.lo);
  const bool leaves_blank = wide_greater(old.lo, old.hi);
  const float2 within = leaves_blank ? old.lo : old.hi;
  const bool skips = may_skip && wide_greater(before, within);
  *scores = (float4)(wide_sum(leaves_before ? before : old.lo, of_blank),
                     wide_sum(skips ? before : within, of_label));
  return leaves_before | (skips ? 2 : leaves_blank) << 2;
}

// Takes this work-item's pairs, from `first` on, through a span. Writes their choices, if there is a place.
INLINE void run_span(Plan plan, Alignment alignment, int span, int first, float4* scores,
                     global uint* choices, local float2 (*edges)[GROUP]) {
  const int place = get_local_id(0);
  int labels[ALIGN_PAIRS];
  bool may_skip[ALIGN_PAIRS];
  UNROLL for (int own = 0; own < ALIGN_PAIRS; ++own) {
    const int pair = first + own;
    labels[own] = label_of(plan, alignment, pair);
    may_skip[own] = labels[own] != label_of(plan, alignment, pair - 1);
    scores[own] = (float4)(pair == 0 ? (float2)(0) : NO_SCORE, NO_SCORE);
    if (span > 0 && pair <= alignment.item.labels)
      scores[own] = alignment.checkpoints[(span - 1L) * plan.pairs + pair];
  }

  const int frames = frames_in(plan, alignment.item, span);
  for (int done = 0; done < frames; done += CHUNK_FRAMES) {
    float logits[CHUNK_FRAMES][ALIGN_PAIRS + 1];  // The blank's is the last.
    float maxima[CHUNK_FRAMES];
    UNROLL_ON_GPUS for (int step = 0; step < CHUNK_FRAMES; ++step) {
      const int frame = span * plan.span + min(done + step, frames - 1);
      maxima[step] = alignment.maxima[frame];
      UNROLL for (int own = 0; own <= ALIGN_PAIRS; ++own) {
        logits[step][own] =
            logit_at(alignment.logits, alignment.index, frame, own < ALIGN_PAIRS ? labels[own] : plan.blank);
      }
    }
    uint words[ALIGN_PAIRS] = {0};
    UNROLL_ON_GPUS for (int step = 0; step < CHUNK_FRAMES; ++step) {
      edges[step % 2][place] = scores[ALIGN_PAIRS - 1].hi;
      sync_group();
      if (done + step < frames) {
        const float2 of_blank = two_sum(logits[step][ALIGN_PAIRS], -maxima[step]);
        float2 before = place > 0 ? edges[step % 2][place - 1] : NO_SCORE;
        UNROLL for (int own = 0; own < ALIGN_PAIRS; ++own) {
          const float2 old_label = scores[own].hi;
          words[own] |=
              choose(&scores[own], before, may_skip[own], of_blank, two_sum(logits[step][own], -maxima[step]))
              << 4 * step;
          before = old_label;
        }
      }
    }
    UNROLL for (int own = 0; own < ALIGN_PAIRS; ++own) {
      if (choices) choices[(long)(done / CHUNK_FRAMES) * plan.width + place * ALIGN_PAIRS + own] = words[own];
    }
  }
}

// A group to a tile of an item. An item's last span is left to the trace.
kernel void checkpoint_scores(WORKSPACE, HEADS(logits), int span) {
  local float2 edges[2][GROUP];
  const int tile = get_group_id(0) % plan.tiles;
  const long index = get_group_id(0) / plan.tiles;
  const Alignment alignment = ALIGNMENT(index);
  if ((span + 1) * plan.span >= alignment.item.frames || first_owned(plan, tile) > alignment.item.labels)
    return;
  const int first = tile_first(plan, tile) + get_local_id(0) * ALIGN_PAIRS;
  float4 scores[ALIGN_PAIRS];
  run_span(plan, alignment, span, first, scores, 0, edges);
  UNROLL for (int own = 0; own < ALIGN_PAIRS; ++own) {
    if (first + own >= first_owned(plan, tile) && first + own <= alignment.item.labels) {
      alignment.checkpoints[(long)span * plan.pairs + first + own] = scores[own];
    }
  }
}

// A group to an item. The path holds states at first, and their classes in the end.
kernel void trace_path(WORKSPACE, HEADS(logits), HEADS(path)) {
  local float2 edges[2][GROUP];
  local float2 ends[2];  // Of the last blank and the last label.
  local int reached;
  const long index = get_group_id(0);
  const Alignment alignment = ALIGNMENT(index);
  const Item item = alignment.item;
  const Heads path = AS_HEADS(path);
  global uint* choices = ARRAY(uint, choices) + index * (plan.span / CHUNK_FRAMES) * plan.width;
  const int spans = (item.frames + plan.span - 1) / plan.span;
  if (get_local_id(0) == 0) {
    ends[0] = ends[1] = NO_SCORE;
    reached = 2 * item.labels;
  }
  sync_group();

  for (int span = spans - 1; span >= 0; --span) {
    const int window = max(reached / 2 + 1 - plan.width, 0);
    const int first = window + get_local_id(0) * ALIGN_PAIRS;
    float4 scores[ALIGN_PAIRS];
    run_span(plan, alignment, span, first, scores, choices, edges);
    UNROLL for (int own = 0; own < ALIGN_PAIRS; ++own) {
      if (span == spans - 1 && first + own == item.labels) ends[0] = scores[own].lo;
      if (span == spans - 1 && first + own == item.labels - 1) ends[1] = scores[own].hi;
    }
    sync_global();
    if (get_local_id(0) == 0) {
      int state = reached - (span == spans - 1 && wide_greater(ends[1], ends[0]));
      for (int frame = frames_in(plan, item, span) - 1; frame >= 0; --frame) {
        *class_at(path, index, span * plan.span + frame) = state;
        const uint word = choices[(long)(frame / CHUNK_FRAMES) * plan.width + state / 2 - window];
        state -= word >> (frame % CHUNK_FRAMES * 4 + state % 2 * 2) & 3;
      }
      reached = state;
    }
    sync_global();
  }

  const bool has_path = fmax(ends[0].x, ends[1].x) > -INFINITY;
  for (int frame = get_local_id(0); frame < item.frames; frame += get_local_size(0)) {
    global int* step = class_at(path, index, frame);
    *step = has_path ? label_of(plan, alignment, *step % 2 == 1 ? *step / 2 : -1) : -1;
  }
}
