// One of dq, dk and dv. Each has a sweep of its own, so no two work-groups add to the same element.
#include "attention/score_gradients.cl"

// Moves on to the task's next tile, from any source. False if there is none.
STEP bool seek_tile(Columns* columns, const Walk* walk, const Rules* rules, const Matrix* matrix, Task task) {
  while (!seek_shown(columns, &walk->sweep, rules, matrix, TILE_COLUMNS)) {
    if (!enter_next_source(columns, walk, matrix, task, TILE_COLUMNS)) return false;
  }
  return true;
}

kernel GROUP_OF(GROUP_SIZE) void sum_gradient(WALK, RULES, RESULTS, OPERANDS) {
  local Shared shared;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Results results = AS_RESULTS;
  const Operands operands = AS_OPERANDS;
  // dq sums k, dk sums q, and dv sums dout.
  const bool is_dv = sweep.products == 1;
  Operand summed = operands.columns[0];
  if (is_dv) summed = operands.columns[1];
  const Worker worker = worker_at(&walk, get_group_id(0));
  const Matrix matrix = matrix_at(&walk, worker.matrix);

  for (int number = worker.first_task; number < matrix.tiles * matrix.splits; number += worker.step) {
    const Task task = task_at(&sweep, &matrix, number);
    if (item < TILE_ROWS) shared.rows[item] = row_at(&sweep, &matrix, task.first_row + item);
    Sums sums;
    clear(&sums);
    Columns columns = no_columns_yet(&matrix);
    for (; seek_tile(&columns, &walk, &rules, &matrix, task); pass_tile(&columns, &matrix, TILE_COLUMNS)) {
      fill_tile(&shared, &sweep, &rules, &operands, &matrix, task.first_row, &columns, !is_dv, item);
      ValueChunk chunk;
      fetch_values(&chunk, &shared, &summed, &columns, 0, worker.slice, item);
      add_weighted(&sums, &shared, &summed, &chunk, &columns, worker.slice, item);
    }
    sync_group();
    if (item < TILE_ROWS) {
      const float factor = !row_takes_part(&sweep, &matrix, shared.rows[item]) ? 0
                           : is_dv                                             ? rules.dropout.kept_scale
                                                                               : 1;
      shared.notes[0][item] = columns.valid && rules.dropout.valid ? factor : NAN;
    }
    store_rotated(&shared, &sums, item);
    sync_group();
    write_rows(&shared, &results, &sweep, rules.scales, &matrix, &task, worker.slice, item);
    sync_group();
  }
}
