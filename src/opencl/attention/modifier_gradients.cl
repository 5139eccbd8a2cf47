// The gradient of the mask or of the distance bias. A work-group adds up tiles of the scores' gradients that
// all belong to the same elements of it, so no two add to the same place.
#include "attention/bias_gradient.cl"
#include "attention/mask_gradient.cl"

// Of `axes` and `diagonals`, the one that is not wanted has no parts.
kernel GROUP_OF(GROUP_SIZE) void sum_modifier_gradient(WALK, RULES, OPERANDS, Axes axes, Diagonals diagonals,
                                                       HEADS(result)) {
  local Shared shared;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Operands operands = AS_OPERANDS;
  const Heads result = AS_HEADS(result);
  const bool of_mask = axes.parts > 0;
  const long group = get_group_id(0);
  Matrix matrix = matrix_at(&walk, 0);
  Columns columns = no_columns_yet(&matrix);
  Visit visit = of_mask ? first_mask_visit(&axes, group) : first_diagonal_visit(&diagonals, group);
  Sums sums;
  clear(&sums);
  while (of_mask ? seek_mask_tile(&visit, &columns, &walk, &rules, &axes, group)
                 : seek_diagonal_tile(&visit, &columns, &walk, &rules, &diagonals, group)) {
    matrix.origin = columns.band.q_origin;
    const int query = visit.query + item;
    if (item < TILE_ROWS) shared.rows[item] = (int2)(visit.head, query < columns.band.row_count ? query : -1);
    fill_tile(&shared, &sweep, &rules, &operands, &matrix, 0, &columns, false, item);
    UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
      sums.column[index] += load_rows(shared.tile + own_column(item, index) * TILE_ROWS, item);
    }
  }
  const bool valid = columns.valid && rules.dropout.valid;
  sync_group();
  store_rotated(&shared, &sums, item);
  sync_group();
  if (of_mask) {
    write_mask_tile(&shared, &sweep, &result, &axes, group, valid, item);
  } else {
    sum_distances(&shared, valid, item);
  }
  sync_group();
  if (!of_mask) write_distances(&shared, (global float*)result.data, &diagonals, rules.reach, group, item);
}
