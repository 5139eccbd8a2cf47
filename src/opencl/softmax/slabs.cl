// The plain forward of dense, short rows that are not whole vectors. A group copies its rows to local memory
// and back in aligned vectors, so it does not matter where each starts. In between, a row is one batch for
// each of its LANES work-items.
#include "softmax/powers.cl"

#define GROUP_ROWS (GROUP / LANES)

// The elements of a vector that exist, if so many are left from its first on.
INLINE int within(int left) { return (1 << clamp(left, 0, 4)) - 1; }

kernel GROUP_OF(GROUP) void softmax(BUFFER(source), BUFFER(result), long rows, int length, float logit_factor,
                                    float gain, int log, int inf_as_zero) {
  local float4 vectors[BATCH * GROUP];
  local float scratch[GROUP];
  const int item = get_local_id(0);
  const long first_row = (long)get_group_id(0) * GROUP_ROWS;
  const long start = first_row * length + 4 * item;
  const int left = (int)min(rows - first_row, (long)GROUP_ROWS) * length - 4 * item;

  Loaded loaded[BATCH];
  UNROLL for (int i = 0; i < BATCH; ++i) {
    const int offset = 4 * GROUP * i;
    loaded[i] = 0;
    if (left - offset >= 4) {
      loaded[i] = load_unconverted(AS_POINTER(char, source), start + offset, TYPE);
    } else if (left > offset) {
      loaded[i] =
          gather_unconverted(AS_POINTER(char, source), TYPE, start + offset, 1, within(left - offset));
    }
  }
  const LogitScale scale = split_scale(logit_factor);
  UNROLL for (int i = 0; i < BATCH; ++i) vectors[item + GROUP * i] = converted(loaded[i]) * scale.sign;
  sync_group();

  local float* own = (local float*)vectors + item / LANES * length + item % LANES;
  const int count = (length - item % LANES + LANES - 1) / LANES;
  float4 x[BATCH];
  UNROLL for (int i = 0; i < 4 * BATCH; ++i) { ((float*)x)[i] = i < count ? own[i * LANES] : -INFINITY; }
  const float peak = group_max(peak_of(x), LANES, scratch);
  const Powers powers = add_powers(x, peak, scale.slope);
  const float ones = group_sum(powers.ones, LANES, scratch);
  const Summary total = {peak, group_sum(powers.others, LANES, scratch) + (ones - 1)};
  const float normaliser = normaliser_of(total, gain, log, inf_as_zero);
  UNROLL for (int i = 0; i < BATCH; ++i) x[i] = normalised(x[i] - peak, scale, normaliser, gain, log);
  UNROLL for (int i = 0; i < 4 * BATCH; ++i) {
    if (i < count) own[i * LANES] = ((float*)x)[i];
  }
  sync_group();

  UNROLL for (int i = 0; i < BATCH; ++i) {
    const int offset = 4 * GROUP * i;
    const float4 values = vectors[item + GROUP * i];
    if (left - offset >= 4) {
      store_vector(values, AS_POINTER(char, result), start + offset, TYPE);
    } else if (left > offset) {
      scatter(values, AS_POINTER(char, result), TYPE, start + offset, 1, within(left - offset));
    }
  }
}
