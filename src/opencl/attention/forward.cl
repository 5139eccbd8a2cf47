// The forward: online softmax over the tiles of a sweep whose rows are queries.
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
    const long first = heads_offset(rules->mask, columns->item, row.x, row.y) + shared->columns[0] * stride;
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
                long batch_item, int item) {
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
    const float weight = exponential(scores[step * TILE_ROWS] - shift);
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
    if (!keeps_weight(&block, rules->dropout, sweep, batch_item, query.x, query.y, key))
      scores[step * TILE_ROWS] = 0;
  }
}

// Writes a row's lse, and leaves the factor of its sums in notes[0]. The stretches' sums are in notes[1].
STEP void finish_row(local Shared* shared, const Results* results, const Sweep* sweep, const Rules* rules,
                     const Matrix* matrix, const Task* task, float maximum, bool valid, int slice, int row) {
  float sum = 0;
  UNROLL for (int other = 0; other < STRETCHES; ++other) sum += shared->notes[1][row + other * TILE_ROWS];
  if (!row_takes_part(sweep, matrix, shared->rows[row])) sum = 0;
  if (!valid || !rules->dropout.valid) sum = NAN;
  shared->notes[0][row] = sum == 0 ? 0 : rules->dropout.kept_scale / sum;
  if (slice > 0 || shared->rows[row].y < 0) return;
  if (sum == 0) maximum = -INFINITY;
  if (matrix->splits > 1) {
    vstore2((float2)(maximum, sum), 0, partial_row(results, sweep, task->partial_row + row) + sweep->width);
  } else {
    write_lse(maximum + log(sum), results, matrix->item, shared->rows[row]);
  }
}

kernel GROUP_OF(GROUP_SIZE) void attend(WALK, RULES, RESULTS, HEADS(q), HEADS(k), HEADS(v)) {
  local Shared shared;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Results results = AS_RESULTS;
  const Operand q = make_operand(AS_HEADS(q), sweep.row_forms[0]);
  const Operand k = make_operand(AS_HEADS(k), sweep.column_forms[0]);
  const Operand v = make_operand(AS_HEADS(v), sweep.column_forms[1]);
  const Worker worker = worker_at(&sweep, get_group_id(0));
  const Matrix matrix = matrix_at(&walk, worker.matrix);

  for (int number = worker.first_task; number < matrix.tiles * matrix.splits; number += sweep.workers) {
    const Task task = task_at(&sweep, &matrix, number);
    if (item < TILE_ROWS) shared.rows[item] = row_at(&sweep, &matrix, task.first_row + item);
    RowState state = {-INFINITY, 0};
    Sums sums;
    clear(&sums);
    Columns columns = no_columns_yet(&matrix);
    seek_columns(&columns, &walk, &matrix, task, TILE_COLUMNS);
    for (; columns.first < columns.end; columns.first += TILE_COLUMNS) {
      list_columns(&shared, &sweep, &matrix, &columns, item);
      sync_group();
      const Sums products =
          multiply_tokens(&shared, &q, &k, rules.scales, matrix.item, task.first_row, &columns, item);
      store_scores(&shared, &products, sweep.scale, item);
      ValueChunk values;
      fetch_values(&values, &shared, &v, &columns, 0, worker.slice, item);
      sync_group();
      shared.notes[1][item] = finish_scores(&shared, &sweep, &rules, &columns, item);
      if (STRETCHES > 1) sync_group();
      weigh(&state, &shared, &sweep, &rules, matrix.item, item);
      sync_group();
      const float8 factors = load_rows(shared.notes[0], item);
      UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) sums.column[index] *= factors;
      add_weighted(&sums, &shared, &v, &values, &columns, worker.slice, item);
    }
    shared.notes[1][item] = state.sum;
    sync_group();
    if (item < TILE_ROWS)
      finish_row(&shared, &results, &sweep, &rules, &matrix, &task, state.maximum, columns.valid,
                 worker.slice, item);
    store_rotated(&shared, &sums, item);
    sync_group();
    write_rows(&shared, &results, &sweep, 0, &matrix, &task, worker.slice, item);
    sync_group();
  }
}
