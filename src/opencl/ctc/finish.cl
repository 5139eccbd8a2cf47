// Each item's loss or score. Only here is it known whether any of its frames was NaN, and whether it was out
// of range. The exact recursion runs here too, so that other items do not pay for a launch.
#include "ctc/exact.cl"
#include "ctc/numbers.cl"
#include "ctc/plan.cl"

DEFINE_REDUCTION(group_wide_sum, float2, wide_sum)

// The exponent goes in as two floats that hold it exactly.
INLINE float2 wide_log(Scaled value) {
  const float2 ln_2 = (float2)(0.693147182f, -1.90465421e-9f);
  const float high = value.y / 256 * 256;
  const float low = value.y % 256;
  const float2 of_high = (float2)(high * ln_2.x, fma(high, ln_2.x, -(high * ln_2.x)) + high * ln_2.y);
  const float2 of_low = (float2)(low * ln_2.x, fma(low, ln_2.x, -(low * ln_2.x)) + low * ln_2.y);
  return wide_sum(wide_sum(of_high, of_low), (float2)(log(mantissa(value)), 0));
}

// A group to an item.
kernel GROUP_OF(GROUP) void finish_loss(WORKSPACE, BUFFER(losses), long stride, HEADS(logits), HEADS(grad),
                                        int merge, float infeasible_loss, float impossible_loss) {
  local float2 scratch[GROUP];
  const long index = get_group_id(0);
  const Item item = ITEMS[index];
  const Heads grad = AS_HEADS(grad);
  const global float* references = ARRAY(float, references) + index * plan.frames;
  const global float* costs = ARRAY(float, costs) + index * plan.frames;
  const bool takes_softmax = plan.normalization == kSoftmax;
  float2 cost = 0;
  for (int frame = get_local_id(0); frame < item.frames; frame += GROUP)
    cost = wide_sum(cost, (float2)(costs[frame], 0));
  cost = group_wide_sum(cost, GROUP, scratch);
  const bool is_undefined = isnan(cost.x);
  const Scaled total = item.status == kFeasible ? ARRAY(Scaled, totals)[index] : SCALED_ONE;
  float loss = wide_sum(cost, -wide_log(total)).x;

  const bool is_out_of_range = is_zero(total) && !is_undefined;
  ExactItem exact = EXACT_ITEM(index, is_out_of_range ? item.frames : 0, merge, true);
  FixedLog sum = join_paths(exact);
  for (int frame = 0; frame < exact.frames && takes_softmax; ++frame)
    sum = fixed_sum(sum, fixed_log(-references[frame]));
  if (is_out_of_range) loss = (takes_softmax ? cost.x : 0) - rounded_log(sum);
  const bool has_loss = loss < INFINITY;
  if (get_local_id(0) == 0) {
    const float unless_nan = item.status == kInfeasible ? infeasible_loss
                             : !has_loss                ? impossible_loss
                             : takes_softmax            ? fmax(loss, 0.0f)
                                                        : loss;
    AS_POINTER(float, losses)[index * stride] = item.status == kInvalid || is_undefined ? NAN : unless_nan;
  }

  // The gradient was written before any of this was known.
  const long spoiled = !has_loss && grad_buffer ? item.frames * plan.classes : 0;
  for (long cell = get_local_id(0); cell < spoiled; cell += GROUP) {
    store(is_undefined ? NAN : 0.0f, grad.data,
          offset_of(grad, index, cell / plan.classes, cell % plan.classes), grad.dtype);
  }
  if (!has_loss || !grad_buffer) exact.frames = 0;
  global int* occupancies = ARRAY(int, occupancies) + slots_row(plan, index, 0);
  move_exact_occupancies(exact, ARRAY(int, slot_of_label) + index * (plan.pairs - 1), occupancies,
                         plan.slots);
  for (long cell = get_local_id(0); cell < (long)exact.frames * item.slots; cell += GROUP) {
    const long frame = cell / item.slots;
    const int slot = cell % item.slots;
    const int of_class = ARRAY(int, slot_classes)[index * plan.slots + slot];
    const float score = (logit_at(exact.logits, index, frame, of_class) - references[frame]) - costs[frame];
    const float occupancy = occupancies[frame * plan.slots + slot] * (1.0f / (1 << OCCUPANCY_BITS));
    store((plan.normalization == kNone ? 0 : exp(score)) - occupancy, grad.data,
          offset_of(grad, index, frame, of_class), grad.dtype);
  }
}

INLINE float logit_on_path(Heads logits, Heads path, long index, int frame) {
  const int of_class = *class_at(path, index, frame);
  return of_class < 0 ? -INFINITY : logit_at(logits, index, frame, of_class);
}

// A group to an item.
kernel GROUP_OF(GROUP) void finish_score(WORKSPACE, BUFFER(scores), long stride, HEADS(logits), HEADS(path),
                                         HEADS(frame_scores)) {
  local float2 scratch[GROUP];
  const long index = get_group_id(0);
  const Item item = ITEMS[index];
  const Heads logits = AS_HEADS(logits);
  const Heads path = AS_HEADS(path);
  const Heads frame_scores = AS_HEADS(frame_scores);
  const global float* references = ARRAY(float, references) + index * plan.frames;
  const global float* costs = ARRAY(float, costs) + index * plan.frames;
  float depth = 0;  // NaN for an undefined item.
  for (int frame = get_local_id(0); frame < item.frames; frame += GROUP) {
    depth += isnan(costs[frame]) ? NAN : references[frame] - logit_on_path(logits, path, index, frame);
  }
  depth = group_sum(depth, GROUP, (local float*)scratch);
  const bool is_nan = item.status == kInvalid || isnan(depth);

  const bool is_out_of_range = depth > DEEPEST_PATH;
  ExactItem exact = EXACT_ITEM(index, is_out_of_range ? item.frames : 0, true, false);
  const bool has_exact_path = !is_never(join_paths(exact));
  if (!has_exact_path) exact.frames = 0;
  trace_exact_path(exact, path);

  const bool has_path = item.status == kFeasible && !is_nan && (!is_out_of_range || has_exact_path);
  const float without_path = is_nan ? NAN : -INFINITY;
  float2 score = 0;
  for (int frame = get_local_id(0); frame < plan.frames; frame += GROUP) {
    float share = has_path ? 0 : without_path;
    if (has_path && frame < item.frames) {
      share = logit_on_path(logits, path, index, frame);
      if (plan.normalization == kSoftmax) share = (share - references[frame]) - costs[frame];
    } else {
      *class_at(path, index, frame) = -1;
    }
    if (frame_scores_buffer)
      ((global float*)frame_scores.data)[offset_of(frame_scores, index, frame, 0)] = share;
    score = wide_sum(score, (float2)(share, 0));
  }
  score = group_wide_sum(score, GROUP, scratch);
  if (get_local_id(0) == 0) AS_POINTER(float, scores)[index * stride] = has_path ? score.x : without_path;
}
