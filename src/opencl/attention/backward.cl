// One of dq, dk and dv. Each has a sweep of its own, so no two work-groups add to the same element.
#include "attention/score_gradients.cl"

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
    while (true) {
      seek_columns(&columns, &walk, &matrix, task, TILE_COLUMNS);
      if (columns.first >= columns.end) break;
      fill_tile(&shared, &sweep, &rules, &operands, &matrix, task.first_row, &columns, !is_dv, item);
      ValueChunk chunk;
      fetch_values(&chunk, &shared, &summed, &columns, 0, worker.slice, item);
      add_weighted(&sums, &shared, &summed, &chunk, &columns, worker.slice, item);
      columns.first += TILE_COLUMNS;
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
