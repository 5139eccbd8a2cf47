// A work-item goes over its vectors in batches, and then back again. The last batch is still in registers, so
// a row of one batch is read once; a longer one finds its latest batches in the cache.
//
// A short row is one batch for each of its 2^SHORT_LANE_BITS lanes. Working out their shares would take
// longer than the softmax, so the compiler is told that much of the plan. For other rows the host gives -1.
#define IS_SHORT (SHORT_LANE_BITS >= 0)
#define HAS_PEAK 1
#include "softmax/totals.cl"
#if GENERAL
#include "softmax/post_ops.cl"
#define OPERAND_ADDRESS(name) AS_POINTER(const char, name)
#define OPERAND_PARAMETER(name) const global char *name##_buffer, long name##_offset
#endif

INLINE void read_batch(real4* x, const Share* share, const Cursor* source, int first, int count, real sign) {
  Loaded loaded[BATCH];
  if (!WHOLE && !GENERAL && is_packed(share, source, first) && first + count <= source->packed_end) {
    // Between a ragged row's ends, no vector needs a test of its own.
    UNROLL for (int i = 0; i < count; ++i) loaded[i] = read_packed(source, first + i);
    UNROLL for (int i = 0; i < count; ++i) x[i] = converted(loaded[i]) * sign;
    return;
  }
  UNROLL for (int i = 0; i < count; ++i) loaded[i] = read(share, source, first + i);
  UNROLL for (int i = 0; i < count; ++i) {
    const int step = first + i;
    x[i] = converted(loaded[i]) * sign;
    if (step >= share->whole_end || (step == 0 && share->early))
      x[i] = only(WHOLE ? 0 : live(share, step), x[i], -INFINITY);
  }
}

// NaN is ignored by the peak, and shows in the sum.
INLINE Summary summarise(const real4* x, real slope) {
  real4 peaks = -REAL_MAX;
  UNROLL for (int i = 0; i < BATCH; ++i) peaks = fmax(peaks, x[i]);
  const Rows peak = peak_by_row(peaks);
  real4 ones = 0;
  real4 others = 0;
  UNROLL for (int i = 0; i < BATCH; ++i) {
    const real4 term = power_of_2((x[i] - peak) * slope);
    const real4 one = term == 1 ? (real4)(1) : (real4)(0);
    ones += one;
    others += term - one;
  }
  const Summary summary = {peak, sum_by_row(others) + (sum_by_row(ones) - 1)};
  return summary;
}

kernel GROUP_OF(GROUP) void softmax(Plan plan, BUFFER(source), BUFFER(mask), BUFFER(result),
                                    BUFFER(workspace), local Summary* lines, FEATURES
#if GENERAL
                                    ,
                                    OPERANDS(OPERAND_PARAMETER)
#endif
) {
  if (IS_LEFT_TO_TWIN) return;
#if IS_SHORT
  plan.parts = 1;
  plan.phase = PHASE_WHOLE;
  plan.span_bits = 2;
  plan.rows_first = false;
  plan.axis_lane_bits = SHORT_LANE_BITS;
  plan.row_lane_bits = 31 - clz(GROUP) - SHORT_LANE_BITS;
#endif
  const Share share = make_share(&plan, AS_TABLE, AS_POINTER(char, result));
  const Cursor source =
      make_cursor(&share, SOURCE, plan.source, AS_POINTER(char, source), KNOWN(plan.source_type));
  const Factors factors = AS_FACTORS;
#if GENERAL
  local Operand operands[32];
  if (plan.post_op_count > 0 && get_local_id(0) == 0) {
    const Operand addresses[] = {OPERANDS(OPERAND_ADDRESS)};
    UNROLL for (int i = 0; i < 32; ++i) operands[i] = addresses[i];
  }
  if (HAS_PTX && plan.post_op_count > 0) sync_group();  // Elsewhere total_of always has a barrier.
#endif

  // Multiplying x by only the sign of the scale is exact, so that its differences from the peak are as good
  // as they can be however large it is. Below a scale of 1 the sign is a half: no difference of halves
  // overflows, and such a scale may keep a logarithm in range.
  const bool halves = fabs(factors.logit) < 1;
  const real sign = ((factors.logit > 0) - (factors.logit < 0)) * (halves ? CONSTANT(0.5) : 1);
  const real size = factors.logit == 0 ? 1 : fabs(factors.logit) * (halves ? 2 : 1);
  // Only f64 takes scales that can overflow here.
  const real slope = TYPE == DTYPE_F64 && isinf(size * LOG2_E) ? REAL_MAX : size * LOG2_E;

  const int steps = IS_SHORT ? BATCH : share.steps;
  real4 x[BATCH];
  Summary own = of_nothing();
  int held = -1;  // The first step of the batch in x.
  NO_UNROLL for (int first = 0; first < (plan.phase == PHASE_FINISH ? 0 : steps); first += BATCH) {
    read_batch(x, &share, &source, held = first, BATCH, sign);
    own = of_both(summarise(x, slope), own, slope);
  }
  const Summary total = total_of(own, slope, &plan, &share, AS_POINTER(Summary, workspace), lines);
  if (plan.phase == PHASE_SUMMARISE) return;

  // A factor of the row's exponentials, or a term of its logarithms. Only a row of -inf lacks its peak's 1.
  const Rows sum = plan.inf_as_zero ? (total.sum == -1 ? (Rows)(0) : total.sum) : total.sum;
  const real gain = factors.before_post_ops;
  const Rows normaliser = plan.log ? -log1p(sum) : gain / (sum + 1);

  const Cursor result =
      make_cursor(&share, RESULT, plan.result, AS_POINTER(char, result), KNOWN(plan.result_type));
#if GENERAL
  const Cursor mask = make_cursor(&share, MASK, plan.second, AS_POINTER(char, mask), DTYPE_U8);
  const Cursor indices = make_cursor(&share, INDEX, plan.index, 0, DTYPE_U8);
  const DropoutNumbers dropout = AS_DROPOUT(dropout);
#endif
  NO_UNROLL for (int first = (steps - 1) & -KEPT; first >= 0; first -= KEPT) {
    if (KEPT < BATCH || first != held) read_batch(x, &share, &source, first, KEPT, sign);
    UNROLL for (int i = 0; i < KEPT; ++i) {
      const int step = first + i;
      if (step >= share.steps) break;
      const real4 below = x[i] - total.peak;
      real4 values = plan.log ? (below * size + normaliser) * gain : power_of_2(below * slope) * normaliser;
#if GENERAL
      values = apply_post_ops(values, AS_TABLE, plan.post_op_count, operands, &share, &result, step);
      const int kept = factors.drops ? kept_elements(&share, &indices, dropout, step) : ALL;
      values = only(kept, values * factors.after_post_ops, 0);
      if (mask_buffer) write(only(kept, 1, 0), &share, &mask, step);
#endif
      write(values, &share, &result, step);
    }
  }
}
