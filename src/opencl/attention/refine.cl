// Refines the terms of some rows in place, as backend/attention/query_terms.h explains. A query's terms are
// its shift, its delta, its log_sum in natural units, and its dlse. Until now its shift is the lse.
#include "attention/online_softmax.cl"

// As the C++ class.
typedef struct {
  int has_coarse_out, refines_all;
  float largest_lse, fixed_slack, relative_slack;
} Refinement;

INLINE bool refines(Refinement rule, float lse) {
  return isfinite(lse) && (rule.refines_all || fabs(lse) > rule.largest_lse);
}

INLINE float4 refined(float4 terms, Refinement rule, float maximum, float log_sum, float mean_gradient) {
  if (maximum == -INFINITY) return (float4)(-INFINITY, 0, 0, 0);
  const float lse = terms.x;
  const bool is_part = lse - maximum > log_sum + rule.fixed_slack + rule.relative_slack * fabs(lse);
  if (fabs(lse) > rule.largest_lse) terms.xz = (float2)(maximum, is_part ? lse - maximum : log_sum);
  const float given = terms.y + terms.w;
  const bool is_trusted = rule.has_coarse_out || fabs(lse) > rule.largest_lse
                              ? isfinite(mean_gradient)
                              : fabs(mean_gradient - given) <= 0x1p-16F * fabs(given);
  if (!is_part && is_trusted) terms.y = mean_gradient - terms.w;
  return terms;
}

// Null for a row that is not to be refined.
STEP global float4* own_terms(global float4* terms, Refinement rule, const Sweep* sweep, const Matrix* matrix,
                              int2 row) {
  if (!row_takes_part(sweep, matrix, row)) return 0;
  terms += terms_index(sweep, matrix->origin, row);
  return refines(rule, terms->x) ? terms : 0;
}

// Brings the sums to the rows' new maxima, and adds the tile's weights times their gradients.
STEP void add_weighted_gradients(Sums* sums, const local Shared* shared, const Sums* gradients, int item) {
  const float8 factors = load_rows(shared->notes[0], item);
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const float8 weights = load_rows(shared->tile + own_column(item, index) * TILE_ROWS, item);
    sums->column[index] = sums->column[index] * factors + weights * gradients->column[index];
  }
}

// The stretches' sums are in notes[1], and the weighted gradients in the tile.
STEP void finish_row(global float4* terms, const local Shared* shared, Refinement rule, const Matrix* matrix,
                     const Rules* rules, float maximum, int row) {
  float sum = 0;
  for (int other = 0; other < STRETCHES; ++other) sum += shared->notes[1][row + other * TILE_ROWS];
  float weighted = 0;
  for (int column = 0; column < TILE_COLUMNS; ++column) weighted += shared->tile[rotated(row, column)];
  *terms =
      refined(*terms, rule, maximum, log(sum / matrix->damping), weighted / sum * rules->dropout.kept_scale);
}

kernel GROUP_OF(GROUP_SIZE) void refine(WALK, RULES, HEADS(q), HEADS(k), HEADS(dout), HEADS(v), VECTOR(sinks),
                                        BUFFER(terms), Refinement rule) {
  local Shared shared;
  local int is_wanted;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Operand q = make_operand(AS_HEADS(q), sweep.row_forms[0], QUERY_TYPE);
  const Operand k = make_operand(AS_HEADS(k), sweep.column_forms[0], KEY_TYPE);
  const Operand dout = make_operand(AS_HEADS(dout), sweep.row_forms[1], QUERY_TYPE);
  const Operand v = make_operand(AS_HEADS(v), sweep.column_forms[1], KEY_TYPE);
  const Worker worker = worker_at(&walk, get_group_id(0));
  const Matrix matrix = matrix_at(&walk, worker.matrix);

  for (int number = worker.first_task; number < matrix.tiles; number += worker.step) {
    const Task task = task_at(&sweep, &matrix, number);
    if (item == 0) is_wanted = 0;
    sync_group();
    global float4* terms = 0;
    if (item < TILE_ROWS) {
      shared.rows[item] = row_at(&sweep, &matrix, task.first_row + item);
      terms = own_terms(AS_POINTER(float4, terms), rule, &sweep, &matrix, shared.rows[item]);
    }
    if (terms) atomic_or(&is_wanted, 1);
    sync_group();
    RowState state = first_state(AS_VECTOR(sinks), &sweep, &matrix, &task, item);
    Sums sums;
    clear(&sums);
    Columns columns = no_columns_yet(&matrix);
    if (is_wanted) enter_only_source(&columns, &sweep, &matrix, task, TILE_COLUMNS);
    for (; seek_shown(&columns, &sweep, &rules, &matrix, TILE_COLUMNS);
         pass_tile(&columns, &matrix, TILE_COLUMNS)) {
      list_columns(&shared, &sweep, &rules, &matrix, &columns, item);
      sync_group();
      const Sums products =
          multiply_tokens(&shared, &q, &k, rules.scales, matrix.origin, task.first_row, &columns, item);
      store_scores(&shared, &products, sweep.scale, item);
      sync_group();
      modify_scores(&shared, &sweep, &rules, &columns, item);
      StretchScores stretch;
      shared.notes[1][item] = finish_scores(&stretch, &shared, &rules, &columns, item);
      sync_group();
      weigh(&state, &stretch, &shared, &sweep, &rules, &matrix, item);
      const Sums gradients =
          multiply_tokens(&shared, &dout, &v, 0, matrix.origin, task.first_row, &columns, item);
      add_weighted_gradients(&sums, &shared, &gradients, item);
      sync_group();
    }
    shared.notes[1][item] = state.sum;
    store_rotated(&shared, &sums, item);
    sync_group();
    if (terms) finish_row(terms, &shared, rule, &matrix, &rules, state.maximum, item);
    sync_group();
  }
}
