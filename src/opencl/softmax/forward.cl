// A work-item goes over its vectors in batches, and then back again. The last batch is still in registers, so
// a row of one batch is read once; a longer one finds its latest batches in the cache.
//
// A short row is one batch for each of its 2^SHORT_LANE_BITS lanes. Working out their shares would take
// longer than the softmax, so the compiler is told that much of the plan. For other rows the host gives -1.
#define IS_SHORT (SHORT_LANE_BITS >= 0)
#include "softmax/powers.cl"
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

INLINE Summary summarise(const real4* x, real slope) {
  const Rows peak = peak_of(x);
  const Powers powers = add_powers(x, peak, slope);
  const Summary summary = {peak, powers.others + (powers.ones - 1)};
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

  const LogitScale scale = split_scale(factors.logit);
  const int steps = IS_SHORT ? BATCH : share.steps;
  real4 x[BATCH];
  Summary own = of_nothing();
  int held = -1;  // The first step of the batch in x.
  NO_UNROLL for (int first = 0; first < (plan.phase == PHASE_FINISH ? 0 : steps); first += BATCH) {
    read_batch(x, &share, &source, held = first, BATCH, scale.sign);
    own = of_both(summarise(x, scale.slope), own, scale.slope);
  }
  const Summary total = total_of(own, scale.slope, &plan, &share, AS_POINTER(Summary, workspace), lines);
  if (plan.phase == PHASE_SUMMARISE) return;

  const real gain = factors.before_post_ops;
  const Rows normaliser = normaliser_of(total, gain, plan.log, plan.inf_as_zero);

  const Cursor result =
      make_cursor(&share, RESULT, plan.result, AS_POINTER(char, result), KNOWN(plan.result_type));
#if GENERAL
  const Cursor mask = make_cursor(&share, MASK, plan.second, AS_POINTER(char, mask), DTYPE_U8);
  const Cursor indices = make_cursor(&share, INDEX, plan.index, 0, DTYPE_U8);
  const DropoutNumbers dropout = AS_DROPOUT(dropout);
#endif
  NO_UNROLL for (int first = (steps - 1) & -KEPT; first >= 0; first -= KEPT) {
    if (KEPT < BATCH || first != held) read_batch(x, &share, &source, first, KEPT, scale.sign);
    UNROLL for (int i = 0; i < KEPT; ++i) {
      const int step = first + i;
      if (step >= share.steps) break;
      real4 values = normalised(x[i] - total.peak, scale, normaliser, gain, plan.log);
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
