// Each item's loss or score. Only here is it known whether any of its frames was NaN.
#include "ctc/numbers.cl"
#include "ctc/plan.cl"

DEFINE_REDUCTION(group_wide_sum, float2, wide_sum)

INLINE float2 total_cost(const global float* costs, int frames, local float2* scratch) {
  float2 sum = 0;
  for (int frame = get_local_id(0); frame < frames; frame += GROUP)
    sum = wide_sum(sum, (float2)(costs[frame], 0));
  return group_wide_sum(sum, GROUP, scratch);
}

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
kernel GROUP_OF(GROUP) void finish_loss(WORKSPACE, BUFFER(losses), long stride, HEADS(grad),
                                        float infeasible_loss, float impossible_loss) {
  local float2 scratch[GROUP];
  const long index = get_group_id(0);
  const Item item = ITEMS[index];
  const float2 cost = total_cost(ARRAY(float, costs) + index * plan.frames, item.frames, scratch);
  const bool is_undefined = isnan(cost.x);
  const Scaled total = item.status == kFeasible ? ARRAY(Scaled, totals)[index] : SCALED_ZERO;
  const float loss = fmax(wide_sum(cost, -wide_log(total)).x, 0.0f);
  // A mask on all of a frame's slots shows in its cost, and not in the total.
  const bool is_impossible = is_zero(total) || loss > GREATEST_LOSS;
  if (get_local_id(0) == 0) {
    const float unless_nan = item.status == kInfeasible ? infeasible_loss
                             : is_impossible            ? impossible_loss
                                                        : loss;
    AS_POINTER(float, losses)[index * stride] = item.status == kInvalid || is_undefined ? NAN : unless_nan;
  }

  // The gradient was written before either was known.
  const Heads grad = AS_HEADS(grad);
  const long spoiled =
      (is_undefined || is_impossible != is_zero(total)) && grad_buffer ? item.frames * plan.classes : 0;
  for (long cell = get_local_id(0); cell < spoiled; cell += GROUP) {
    store(is_undefined ? NAN : 0.0f, grad.data,
          offset_of(grad, index, cell / plan.classes, cell % plan.classes), grad.dtype);
  }
}

// A group to an item.
kernel GROUP_OF(GROUP) void finish_score(WORKSPACE, BUFFER(scores), long stride, HEADS(path)) {
  local float2 scratch[GROUP];
  const long index = get_group_id(0);
  const Item item = ITEMS[index];
  const Heads path = AS_HEADS(path);
  const float cost = total_cost(ARRAY(float, costs) + index * plan.frames, item.frames, scratch).x;
  const bool is_nan = item.status == kInvalid || isnan(cost);
  if (get_local_id(0) == 0) {
    const bool has_path = item.status == kFeasible && (item.frames == 0 || *class_at(path, index, 0) >= 0);
    AS_POINTER(float, scores)[index * stride] = is_nan ? NAN : has_path ? 0 - cost : -INFINITY;
  }
  for (int frame = (is_nan ? 0 : item.frames) + get_local_id(0); frame < plan.frames; frame += GROUP) {
    *class_at(path, index, frame) = -1;
  }
}
