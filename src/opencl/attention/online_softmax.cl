// The softmax of rows that are queries, a tile at a time.
#include "attention/finish.cl"

// Applies the cap, the mask and the band to a work-item's stretch, and returns its maximum.
STEP float finish_scores(local Shared* shared, const Sweep* sweep, const Rules* rules, const Columns* columns,
                         int item) {
  local float* scores = shared->tile + stretch_row(item);
  const int2 row = shared->rows[stretch_row(item)];
  const int begin = stretch_begin(item);
  const int end = begin + STRETCH;
  if (sweep->softcap != 0) {
    const float inverse = 1 / sweep->softcap;
    for (int column = begin; column < end; ++column) {
      if (shared->columns[column] >= 0)
        scores[column * TILE_ROWS] = sweep->softcap * tanh(scores[column * TILE_ROWS] * inverse);
    }
  }
  if (rules->mask.data && row.y >= 0) {
    // With a mask the columns are consecutive keys.
    const long stride = rules->mask.channel_stride;
    const long first = heads_offset(rules->mask, columns->item, row.x, row.y) +
                       (columns->band_begin + columns->first) * stride;
    const int last = min(end, columns->end - columns->first);
    UNROLL_BY_8 for (int column = begin; column < last; ++column) {
      scores[column * TILE_ROWS] = masked(scores[column * TILE_ROWS], rules->mask, first + column * stride);
    }
  }
  const int3 hidden = hidden_columns(columns, row.y, TILE_COLUMNS);
  for (int column = begin; column < min(hidden.x, end); ++column) scores[column * TILE_ROWS] = -INFINITY;
  for (int column = max(hidden.y, begin); column < min(hidden.z, end); ++column)
    scores[column * TILE_ROWS] = -INFINITY;

  float maximum = -INFINITY;
  UNROLL_ON_GPUS for (int step = 0; step < STRETCH; ++step) {
    maximum = fmax(maximum, scores[(begin + step) * TILE_ROWS]);
  }
  return maximum;
}

// The sum is that of the work-item's own stretches.
typedef struct {
  float maximum, sum;
} RowState;

// Turns a stretch into weights under the row's new maximum, from notes[1]. Leaves the factor that brings the
// row's earlier sums to that maximum in notes[0].
STEP void weigh(RowState* state, local Shared* shared, const Sweep* sweep, const Rules* rules,
                const Matrix* matrix, int item) {
  const int row = stretch_row(item);
  float maximum = state->maximum;
  UNROLL for (int other = 0; other < STRETCHES; ++other) {
    maximum = fmax(maximum, shared->notes[1][row + other * TILE_ROWS]);
  }
  const float shift = maximum == -INFINITY ? 0 : maximum;
  const float factor = exponential(state->maximum - shift);
  if (item < TILE_ROWS) shared->notes[0][row] = factor;

  local float* scores = shared->tile + stretch_begin(item) * TILE_ROWS + row;
  float sum = 0;
  UNROLL_ON_GPUS for (int step = 0; step < STRETCH; ++step) {
    const float weight = exponential(scores[step * TILE_ROWS] - shift) * matrix->damping;
    scores[step * TILE_ROWS] = weight;
    sum += weight;
  }
  state->maximum = maximum;
  state->sum = state->sum * factor + sum;
  if (!rules->dropout.active) return;

  DropoutBlock block = NO_DROPOUT_BLOCK;
  const int2 query = shared->rows[row];
  for (int step = 0; step < STRETCH; ++step) {
    const int key = shared->columns[stretch_begin(item) + step];
    if (!keeps_weight(&block, rules->dropout, sweep, matrix->item, query.x, query.y, key))
      scores[step * TILE_ROWS] = 0;
  }
}
