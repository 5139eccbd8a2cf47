// The one pass over all logits, of TYPE: each frame's log-sum-exp, and its gradient.
#include "ctc/plan.cl"

// A DENSE row has adjacent classes, and each LANES members hold a stretch of them, at constant offsets.
#define STRIDE(view) (DENSE ? 1 : view.channel_stride)
#define UNROLL_BY_4 _Pragma("unroll 4")

DEFINE_REDUCTION(group_sum2, float2, ADD)

// Returns exp(logit - maximum), and adds it to sums.x if it is exactly 1, or else to sums.y. Added to a 1,
// the small terms of a confident frame would be rounded away, and they are all of its cost.
INLINE float add_term(float2* sums, float logit, float maximum) {
  const float term = exp(logit - maximum);
  *sums += logit == maximum ? (float2)(term, 0) : (float2)(0, term);
  return term;
}

// For a frame whose log-sum-exp is maximum + log_sum.
INLINE float cost_of(float reference, float maximum, float log_sum, int normalization) {
  if (normalization == kSoftmax) return (maximum - reference) + log_sum;
  const bool is_off = normalization == kChecked && fabs(maximum + log_sum) * PER_LOG_SUM_TOLERANCE > 1;
  return is_off || isnan(log_sum) ? NAN : -reference;
}

// A team to a frame of an item. Each member keeps HELD logits, and reads any others three times. For an
// alignment, which has no slots, the references are the maxima.
kernel GROUP_OF(GROUP) void normalise_frames(WORKSPACE, int team, HEADS(logits), HEADS(grad)) {
  local float2 scratch[GROUP];
  const Heads logits = AS_HEADS(logits);
  const Heads grad = AS_HEADS(grad);
  const Teammate mate = join_team(plan, team);
  const Item item = ITEMS[mate.item];
  const bool is_own = mate.frame < item.frames;
  const int classes = is_own ? plan.classes : 0;
  const int lane = mate.member & (LANES - 1);
  const int first_held = DENSE ? (mate.member - lane) * HELD + lane : mate.member;
  const int held_step = DENSE ? LANES : team;
  const int first_unheld = mate.member + HELD * team;
  const global char* from = logits.data + offset_of(logits, mate.item, mate.frame, 0) * SIZE_OF(TYPE);
  global char* to = grad.data + offset_of(grad, mate.item, mate.frame, 0) * SIZE_OF(TYPE);
#define LOGIT(index) load(from, (index)*STRIDE(logits), TYPE)
#define SOFTMAX(index) (exp(LOGIT(index) - maximum) * normaliser)
#define STORE(index, value) store(value, to, (index)*STRIDE(grad), TYPE)

  // Asked for now, so that its latency passes with that of the logits.
  const long cell = mate.item * plan.frames + mate.frame;
  float reference = is_own && plan.slots > 0 ? ARRAY(float, references)[cell] : 0;

  float held[HELD];
  float maximum = -INFINITY;
  UNROLL for (int place = 0; place < HELD; ++place) {
    const int step = place * held_step;
    held[place] = step < classes - first_held ? LOGIT((long)first_held + step) : -INFINITY;
  }
  UNROLL_BY_4 for (int index = first_unheld; index < classes; index += team) {
    maximum = fmax(maximum, LOGIT(index));
  }
  UNROLL for (int place = 0; place < HELD; ++place) maximum = fmax(maximum, held[place]);
  maximum = group_max(maximum, team, (local float*)scratch);
  if (plan.normalization == kNone && maximum == -INFINITY) maximum = 0;

  float2 sums = 0;
  UNROLL for (int place = 0; place < HELD; ++place) held[place] = add_term(&sums, held[place], maximum);
  UNROLL_BY_4 for (int index = first_unheld; index < classes; index += team) {
    add_term(&sums, LOGIT(index), maximum);
  }
  sums = group_sum2(sums, team, scratch);
  const float excess = (sums.x - 1) + sums.y;
  if (is_own && mate.member == 0) {
    if (plan.slots == 0) ARRAY(float, references)[cell] = reference = maximum;
    ARRAY(float, costs)[cell] = cost_of(reference, maximum, log1p(excess), plan.normalization);
  }

  const bool has_gradient = is_own && grad_buffer;
  const float normaliser = plan.normalization == kNone ? 0 : 1 / (1 + excess);
  if (has_gradient) {
    UNROLL for (int place = 0; place < HELD; ++place) {
      const int step = place * held_step;
      if (step < classes - first_held) STORE((long)first_held + step, held[place] * normaliser);
    }
    UNROLL_BY_4 for (int index = first_unheld; index < classes; index += team) {
      STORE(index, SOFTMAX(index));
    }
  } else if (grad_buffer && mate.frame < plan.frames) {
    for (int index = mate.member; index < plan.classes; index += team)
      STORE(index, item.status == kInvalid ? NAN : 0.0f);
  }

  // The few classes with an occupancy are written again, while their lines are still in the cache.
  sync_global();
  for (int first = mate.member; has_gradient && first < item.slots; first += IN_FLIGHT * team) {
    int indices[IN_FLIGHT];
    float values[IN_FLIGHT];
    UNROLL for (int place = 0; place < IN_FLIGHT; ++place) {
      const int slot = min(first + place * team, item.slots - 1);
      const int occupancy = ARRAY(int, occupancies)[slots_row(plan, mate.item, mate.frame) + slot];
      const int index = ARRAY(int, slot_classes)[mate.item * plan.slots + slot];
      indices[place] = (occupancy > 0) & (slot == first + place * team) ? index : -1;
      values[place] = occupancy * (-1.0f / (1 << OCCUPANCY_BITS));
    }
    UNROLL for (int place = 0; place < IN_FLIGHT; ++place) values[place] += SOFTMAX(max(indices[place], 0));
    UNROLL for (int place = 0; place < IN_FLIGHT; ++place) {
      if (indices[place] >= 0) STORE(indices[place], values[place]);
    }
  }
}
