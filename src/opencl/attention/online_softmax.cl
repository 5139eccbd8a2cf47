// The softmax of rows that are queries, a tile at a time.
#include "attention/finish.cl"

INLINE int distance_at(const Columns* columns, int2 row, int column) {
  return columns->band_begin + columns->first + column - row.y - columns->band.position;
}

// A flat tile has few rows in use, so each work-item biases the columns that it lists, four rows at a time.
// Those of the first rows are fetched before the products.
#define SHARES_BIASES (IS_FLAT && MAY_BE_MODIFIED)

INLINE bool shares_biases(const Rules* rules, const Columns* columns) {
  return SHARES_BIASES && has_plain_bias(rules, columns);
}

#if SHARES_BIASES
STEP void fetch_shared_biases(float* bits, const local Shared* shared, const Rules* rules,
                              const Columns* columns, int first_row, int item) {
  const global char* centres[4];
  int distances[BIAS_RUN];
  UNROLL for (int index = 0; index < BIAS_RUN; ++index) {
    const int2 row = shared->rows[first_row + index % 4];
    centres[index % 4] = bias_centre(rules, row.x);
    distances[index] =
        clamp(distance_at(columns, row, item + index / 4 * GROUP_SIZE), -rules->reach, rules->reach);
  }
  if (rules->bias.dtype == DTYPE_F32) {
    UNROLL for (int index = 0; index < BIAS_RUN; ++index) {
      bits[index] = ELEMENT(float, centres[index % 4], distances[index]);
    }
  } else {
    UNROLL for (int index = 0; index < BIAS_RUN; ++index) {
      bits[index] = as_float((uint)ELEMENT(ushort, centres[index % 4], distances[index]));
    }
  }
}

// Returns whether any of them is -inf.
STEP bool add_shared_biases(local Shared* shared, float* biases, const Rules* rules, const Columns* columns,
                            int item) {
  int4 hides = 0;
  int first_row = 0;
  NO_UNROLL while (true) {
    widen_bias_run(biases, rules);
    UNROLL for (int index = 0; index < LISTED_COLUMNS; ++index) {
      local float4* scores =
          (local float4*)(shared->tile + (item + index * GROUP_SIZE) * TILE_ROWS + first_row);
      const float4 four = vload4(index, biases);
      hides |= four == -INFINITY;
      *scores = select(*scores + four, four, four == -INFINITY);
    }
    first_row += 4;
    if (first_row == TILE_ROWS || shared->rows[first_row].y < 0) return any(hides);
    fetch_shared_biases(biases, shared, rules, columns, first_row, item);
  }
}
#endif

// Applies the modifiers to the stretch of `row` from the column `begin` on. What this leaves in columns
// outside the sequence means nothing.
STEP void add_biases(local float* scores, const Rules* rules, const Columns* columns, int2 row, int begin) {
  if (has_plain_bias(rules, columns)) {
    if (SHARES_BIASES) return;
    NO_UNROLL for (int done = 0; done < STRETCH; done += BIAS_RUN) {
      float run[BIAS_RUN];
      fetch_bias_run(run, rules, row.x, distance_at(columns, row, begin + done));
      widen_bias_run(run, rules);
      local float* first = scores + (begin + done) * TILE_ROWS;
      UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) {
        first[step * TILE_ROWS] = biased(first[step * TILE_ROWS], run[step]);
      }
    }
    return;
  }
  NO_UNROLL for (int first = begin; first < min(begin + STRETCH, columns->end - columns->first); first += 8) {
    float8 biases = row_biases(rules, columns, false, row, first);
    UNROLL_BY_8 for (int step = 0; step < 8; ++step, biases = biases.s12345670) {
      local float* score = scores + (first + step) * TILE_ROWS;
      *score = biased(*score, biases.s0);
    }
  }
}

// Applies the cap and the modifiers to a work-item's stretch.
STEP void modify_scores(local Shared* shared, const Sweep* sweep, const Rules* rules, const Columns* columns,
                        int item) {
  local float* scores = shared->tile + stretch_row(item);
  const int2 row = shared->rows[stretch_row(item)];
  const int begin = stretch_begin(item);
  if (sweep->softcap != 0) {
    const float inverse = 1 / sweep->softcap;
    for (int column = begin; column < begin + STRETCH; ++column) {
      if (shared->columns[column] >= 0)
        scores[column * TILE_ROWS] = sweep->softcap * tanh(scores[column * TILE_ROWS] * inverse);
    }
  }
  if (is_modified(rules, columns) && row.y >= 0) add_biases(scores, rules, columns, row, begin);
}

typedef struct {
  float step[STRETCH];
} StretchScores;

// Applies the band to a work-item's stretch, takes it into `own`, and returns its maximum.
STEP float finish_scores(StretchScores* own, local Shared* shared, const Rules* rules, const Columns* columns,
                         int item) {
  local float* scores = shared->tile + stretch_row(item);
  const int2 row = shared->rows[stretch_row(item)];
  const int begin = stretch_begin(item);
  const int end = begin + STRETCH;
  const int3 hidden = hidden_columns(columns, row.y, TILE_COLUMNS);
  for (int column = begin; column < min(hidden.x, end); ++column) scores[column * TILE_ROWS] = -INFINITY;
  const int hidden_end = is_modified(rules, columns) ? end : min(hidden.z, end);
  for (int column = max(hidden.y, begin); column < hidden_end; ++column)
    scores[column * TILE_ROWS] = -INFINITY;

  float maximum = -INFINITY;
  UNROLL_ON_GPUS for (int step = 0; step < STRETCH; ++step) {
    own->step[step] = scores[(begin + step) * TILE_ROWS];
    maximum = fmax(maximum, own->step[step]);
  }
  return maximum;
}

// The sum is that of the work-item's own stretches.
typedef struct {
  float maximum, sum;
} RowState;

// A row begins with its sink, in its first split and stretch, unless it is outside all packed sequences.
STEP RowState first_state(Vector sinks, const Sweep* sweep, const Matrix* matrix, const Task* task,
                          int item) {
  RowState state = {-INFINITY, 0};
  if (!sinks.data || task->split > 0 || (is_packed(sweep) && matrix->item >= sweep->packed_count))
    return state;
  state.maximum = vector_real(sinks, row_at(sweep, matrix, task->first_row + stretch_row(item)).x);
  if (item < TILE_ROWS && state.maximum != -INFINITY) state.sum = matrix->damping;
  return state;
}

// Turns a stretch into weights under the row's new maximum, from notes[1]. Leaves the factor that brings the
// row's earlier sums to that maximum in notes[0].
STEP void weigh(RowState* state, const StretchScores* own, local Shared* shared, const Sweep* sweep,
                const Rules* rules, const Matrix* matrix, int item) {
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
    const float weight = exponential(own->step[step] - shift) * matrix->damping;
    scores[step * TILE_ROWS] = weight;
    sum += weight;
  }
  state->maximum = maximum;
  state->sum = state->sum * factor + sum;
  if (!rules->dropout.active) return;

  KeptBits bits = NO_KEPT_BITS;
  const int2 query = shared->rows[row];
  for (int step = 0; step < STRETCH; ++step) {
    const int key = shared->columns[stretch_begin(item) + step];
    if (!keeps(&bits, rules, sweep, matrix->item, query.x, query.y, key)) scores[step * TILE_ROWS] = 0;
  }
}
