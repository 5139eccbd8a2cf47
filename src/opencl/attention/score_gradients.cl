// A tile of the backward, with either queries or keys as its rows. From one product, of q and k, it holds the
// weights that dv sums by. With a second one, of dout and v, it holds the gradients of the scores.
#include "attention/finish.cl"

typedef struct {
  Operand rows[2];
  Operand columns[2];
  const global float4* query_terms;
} Operands;

// In the backward, the types of queries and keys are known together.
#define OPERANDS \
  HEADS(first_rows), HEADS(first_columns), HEADS(second_rows), HEADS(second_columns), READ_ONLY(query_terms)
#define AS_OPERANDS                                                                  \
  {                                                                                  \
    {make_operand(AS_HEADS(first_rows), sweep.row_forms[0], QUERY_TYPE),             \
     make_operand(AS_HEADS(second_rows), sweep.row_forms[1], QUERY_TYPE)},           \
        {make_operand(AS_HEADS(first_columns), sweep.column_forms[0], QUERY_TYPE),   \
         make_operand(AS_HEADS(second_columns), sweep.column_forms[1], QUERY_TYPE)}, \
        AS_POINTER(const float4, query_terms)                                        \
  }

// Puts each query's shift in notes[0], its delta in notes[1], and its log_sum in notes[2]. Each work-item
// reads only the rows and columns that it has listed itself.
STEP void note_query_terms(local Shared* shared, const Sweep* sweep, const global float4* query_terms,
                           const Columns* columns, int item) {
  for (int place = item; place < (sweep->rows_are_keys ? TILE_COLUMNS : TILE_ROWS); place += GROUP_SIZE) {
    const int2 query =
        sweep->rows_are_keys ? (int2)(columns->head, shared->columns[place]) : shared->rows[place];
    const float4 terms = query.y < 0 ? (float4)(-INFINITY, 0, 0, 0)
                                     : query_terms[terms_index(sweep, columns->band.q_origin, query)];
    shared->notes[0][place] = terms.x;
    shared->notes[1][place] = terms.y;
    shared->notes[2][place] = terms.z;
  }
}

INLINE float weight_of(float score, const local Shared* shared, int query) {
  const float shift = shared->notes[0][query];
  return shift == -INFINITY ? 0 : exponential(score - shift - shared->notes[2][query]);
}

// Turns a stretch of scores into weights. Where a second product follows, a dropped weight is negated instead
// of cleared, and with `through_cap` each is multiplied by the slope of the cap.
STEP void recover_weights(local Shared* shared, const Sweep* sweep, const Rules* rules,
                          const Columns* columns, bool through_cap, int item) {
  const int row = stretch_row(item);
  const int2 own = shared->rows[row];
  const int3 hidden = hidden_columns(columns, own.y, TILE_COLUMNS);
  const bool is_key = sweep->rows_are_keys;
  const int head = is_key ? columns->head : own.x;
  const float inverse_cap = 1 / sweep->softcap;
  const float if_dropped = sweep->products == 2 ? -1 : 0;
  const bool is_plain = sweep->softcap == 0 && !is_modified(rules, columns) && !rules->dropout.active;
  local float* scores = shared->tile + row;
  const int begin = stretch_begin(item);
#define IS_HIDDEN(column) ((column) < hidden.x || ((column) >= hidden.y && (column) < hidden.z))
  if (is_plain) {
    UNROLL_BY_8 for (int column = begin; column < begin + STRETCH; ++column) {
      const float weight = weight_of(scores[column * TILE_ROWS], shared, is_key ? column : row);
      scores[column * TILE_ROWS] = IS_HIDDEN(column) ? 0 : weight;
    }
    return;
  }
  KeptBits bits = NO_KEPT_BITS;
  float8 biases = 0;
  NO_UNROLL for (int column = begin; column < begin + STRETCH; ++column, biases = biases.s12345670) {
    if (is_modified(rules, columns) && own.y >= 0 && column % 8 == 0)
      biases = row_biases(rules, columns, is_key, own, column);
    const int other = shared->columns[column];
    float weight = 0;
    if (own.y >= 0 && other >= 0 && !IS_HIDDEN(column)) {
      const int query = is_key ? other : own.y;
      const int key = is_key ? own.y : other;
      float score = scores[column * TILE_ROWS];
      float slope = 1;
      if (sweep->softcap != 0) {
        const float ratio = tanh(score * inverse_cap);
        score = sweep->softcap * ratio;
        if (through_cap) slope = 1 - ratio * ratio;
      }
      if (MAY_BE_MODIFIED) score = biased(score, biases.s0);
      if (score != -INFINITY) weight = weight_of(score, shared, is_key ? column : row) * slope;
      if (rules->dropout.active && !keeps(&bits, rules, sweep, columns->item, head, query, key))
        weight *= if_dropped;
    }
    scores[column * TILE_ROWS] = weight;
  }
}

// A weight of 0 gives 0, whatever the hidden value holds.
STEP void store_gradients(local Shared* shared, const Sums* products, bool rows_are_keys, float kept_scale,
                          int item) {
  const float8 by_row = load_rows(shared->notes[1], item);
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const int column = own_column(item, index);
    local float* line = shared->tile + column * TILE_ROWS;
    const float8 weights = load_rows(line, item);
    const float8 kept = select(products->column[index] * kept_scale, (float8)(0), weights < 0);
    const float8 gradients =
        fabs(weights) * (kept - (rows_are_keys ? (float8)(shared->notes[1][column]) : by_row));
    store_rows(select(gradients, (float8)(0), weights == 0), line, item);
  }
}

// Fills the tile, whose rows the caller has listed. Others may read it after the next barrier.
INLINE void fill_tile(local Shared* shared, const Sweep* sweep, const Rules* rules, const Operands* operands,
                      const Matrix* matrix, long first_row, const Columns* columns, bool through_cap,
                      int item) {
  list_columns(shared, sweep, rules, matrix, columns, item);
  note_query_terms(shared, sweep, operands->query_terms, columns, item);
  int product = 0;
  do {
    sync_group();
    Operand left = operands->rows[0];
    Operand right = operands->columns[0];
    if (product == 1) {
      left = operands->rows[1];
      right = operands->columns[1];
    }
    const Sums products =
        multiply_tokens(shared, &left, &right, rules->scales, matrix->origin, first_row, columns, item);
    if (product == 0) {
      store_scores(shared, &products, sweep->scale, item);
    } else {
      store_gradients(shared, &products, sweep->rows_are_keys, rules->dropout.kept_scale, item);
    }
    sync_group();
    if (product == 0) recover_weights(shared, sweep, rules, columns, through_cap, item);
  } while (++product < sweep->products);
}
