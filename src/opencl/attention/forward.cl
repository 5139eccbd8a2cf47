// The forward: online softmax over the tiles of a sweep whose rows are queries.
#define WEAVES_PRODUCTS (IS_GPU && TILE_ROWS == 128)
#include "attention/key_scales.cl"
#include "attention/key_store.cl"
#include "attention/online_softmax.cl"

// Looks up the pages of the columns that this work-item has listed.
STEP void place_columns(local Shared* shared, const KeyStore* store, long sequence, int item) {
#if MAY_BE_PAGED
  if (!store->pages.data || item >= TILE_COLUMNS) return;
  int keys[LISTED_COLUMNS];
  int2 places[LISTED_COLUMNS];
  UNROLL for (int index = 0; index < LISTED_COLUMNS; ++index) {
    keys[index] = shared->columns[item + index * GROUP_SIZE];
  }
  place_keys(places, *store, sequence, keys, LISTED_COLUMNS);
  UNROLL for (int index = 0; index < LISTED_COLUMNS; ++index) {
    shared->places[item + index * GROUP_SIZE] = places[index];
    if (keys[index] >= 0 && places[index].x < 0) shared->columns[item + index * GROUP_SIZE] = MISSING_KEY;
  }
#endif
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
    write_lse(maximum + log(sum / matrix->damping), results, matrix->origin, shared->rows[row]);
  }
}

kernel GROUP_OF(GROUP_SIZE) void attend(WALK, RULES, RESULTS, HEADS(q), HEADS(k), HEADS(v), VECTOR(sinks),
                                        KEY_STORE, ROW_SCALES(k), ROW_SCALES(v)) {
  local Shared shared;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Results results = AS_RESULTS;
  const KeyStore store = AS_KEY_STORE;
  const Operand q = make_operand(AS_HEADS(q), sweep.row_forms[0], QUERY_TYPE);
  const Operand k = make_operand(AS_HEADS(k), sweep.column_forms[0], KEY_TYPE);
  const Operand v = make_operand(AS_HEADS(v), sweep.column_forms[1], KEY_TYPE);
  const RowScales k_scales = AS_ROW_SCALES(k, k.form);
  const RowScales v_scales = AS_ROW_SCALES(v, v.form);
  const Worker worker = worker_at(&walk, get_group_id(0));
  const Matrix matrix = matrix_at(&walk, worker.matrix);

  for (int number = worker.first_task; number < matrix.tiles * matrix.splits; number += worker.step) {
    const Task task = task_at(&sweep, &matrix, number);
    if (item < TILE_ROWS) shared.rows[item] = row_at(&sweep, &matrix, task.first_row + item);
    RowState state = first_state(AS_VECTOR(sinks), &sweep, &matrix, &task, item);
    Sums sums;
    clear(&sums);
    Columns columns = no_columns_yet(&matrix);
    enter_only_source(&columns, &sweep, &matrix, task, TILE_COLUMNS);
    for (; seek_shown(&columns, &sweep, &rules, &matrix, TILE_COLUMNS);
         pass_tile(&columns, &matrix, TILE_COLUMNS)) {
      // Shared biases need no probes: they hide a key's score whatever it is, and are known before its value.
      const bool is_shared = shares_biases(&rules, &columns);
      Probes probes;
      if (!is_shared) load_probes(&probes, &sweep, &rules, &columns, item);
      list_all_columns(&shared, &sweep, &matrix, &columns, item);
      place_columns(&shared, &store, matrix.item, item);
      if (!is_shared && needs_search(&probes, &sweep, &rules, &columns))
        unlist_unseen(&shared, &sweep, &rules, &matrix, &columns, item);
      sync_group();
#if SHARES_BIASES
      float biases[BIAS_RUN];
      if (is_shared) fetch_shared_biases(biases, &shared, &rules, &columns, 0, item);
#endif
      ColumnScales scales;
      if (has_8_bits(&k)) fetch_scales(&scales, &shared, &k_scales, &columns, item);
      Sums products =
          multiply_tokens(&shared, &q, &k, rules.scales, matrix.origin, task.first_row, &columns, item);
      if (has_8_bits(&k)) scale_products(&products, &scales);
      store_scores(&shared, &products, sweep.scale, item);
      sync_group();
      modify_scores(&shared, &sweep, &rules, &columns, item);
#if SHARES_BIASES
      sync_group();
      if (is_shared && add_shared_biases(&shared, biases, &rules, &columns, item))
        unlist_unseen(&shared, &sweep, &rules, &matrix, &columns, item);
      sync_group();
#endif
      // Any sooner, a wait for a bias or a mask would be a wait for these slower loads too.
      if (has_8_bits(&k)) fetch_scales(&scales, &shared, &v_scales, &columns, item);
      ValueChunk values;
      fetch_values(&values, &shared, &v, &columns, 0, worker.slice, item);
      StretchScores stretch;
      shared.notes[1][item] = finish_scores(&stretch, &shared, &rules, &columns, item);
      if (STRETCHES > 1) sync_group();
      weigh(&state, &stretch, &shared, &sweep, &rules, &matrix, item);
      sync_group();
      if (has_8_bits(&k)) scale_weights(&shared, &scales, item);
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
