// The same two passes over batches as the forward.
#define HAS_PEAK 0
#include "softmax/totals.cl"

typedef struct {
  Cursor y, dy;
#if GENERAL
  Cursor indices;
  DropoutNumbers dropout;
  bool drops;
#endif
} Inputs;

INLINE void read_batch(real4* y, real4* dy, const Share* share, const Inputs* inputs, int first, int count) {
  Loaded loaded[BATCH][2];
  UNROLL for (int i = 0; i < count; ++i) {
    loaded[i][0] = read(share, &inputs->y, first + i);
    loaded[i][1] = read(share, &inputs->dy, first + i);
  }
  UNROLL for (int i = 0; i < count; ++i) {
    y[i] = converted(loaded[i][0]);
    dy[i] = converted(loaded[i][1]);
#if GENERAL
    if (inputs->drops)
      dy[i] = only(kept_elements(share, &inputs->indices, inputs->dropout, first + i), dy[i], 0);
#endif
  }
}

kernel GROUP_OF(GROUP) void softmax(const Plan plan, BUFFER(source), BUFFER(gradient), BUFFER(result),
                                    BUFFER(workspace), local Summary* lines, FEATURES) {
  if (IS_LEFT_TO_TWIN) return;
  const Share share = make_share(&plan, AS_TABLE, AS_POINTER(char, result));
  const Factors factors = AS_FACTORS;
  const Inputs inputs = {
    make_cursor(&share, SOURCE, plan.source, AS_POINTER(char, source), KNOWN(plan.source_type)),
    make_cursor(&share, GRADIENT, plan.second, AS_POINTER(char, gradient), KNOWN(plan.second_type)),
#if GENERAL
    make_cursor(&share, INDEX, plan.index, 0, DTYPE_U8),
    AS_DROPOUT(dropout),
    factors.drops
#endif
  };

  real4 y[BATCH];
  real4 dy[BATCH];
  real4 sums = 0;
  int held = -1;  // The first step of the batch in y and dy.
  NO_UNROLL for (int first = 0; first < (plan.phase == PHASE_FINISH ? 0 : share.steps); first += BATCH) {
    read_batch(y, dy, &share, &inputs, held = first, BATCH);
    UNROLL for (int i = 0; i < BATCH; ++i) sums += plan.log ? dy[i] : dy[i] * y[i];
  }
  const Summary own = {(Rows)(0), sum_by_row(sums)};
  const Rows sum = total_of(own, 0, &plan, &share, AS_POINTER(Summary, workspace), lines).sum;
  if (plan.phase == PHASE_SUMMARISE) return;

  const real gain = factors.logit * factors.before_post_ops * factors.after_post_ops;
  const Cursor result =
      make_cursor(&share, RESULT, plan.result, AS_POINTER(char, result), KNOWN(plan.result_type));
  NO_UNROLL for (int first = (share.steps - 1) & -KEPT; first >= 0; first -= KEPT) {
    if (KEPT < BATCH || first != held) read_batch(y, dy, &share, &inputs, first, KEPT);
    UNROLL for (int i = 0; i < KEPT; ++i) {
      if (first + i >= share.steps) break;
      const real4 values = plan.log ? dy[i] - power_of_2(y[i] * LOG2_E) * sum : y[i] * (dy[i] - sum);
      write(values * gain, &share, &result, first + i);
    }
  }
}
