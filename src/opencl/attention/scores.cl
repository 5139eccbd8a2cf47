// From products to scores. Between the two products of a tile each work-item has a stretch of one row of it.
#include "attention/rules.cl"
#include "attention/tiles.cl"

#define STRETCHES (GROUP_SIZE / TILE_ROWS)
#define STRETCH (TILE_COLUMNS / STRETCHES)

INLINE int stretch_row(int item) { return item % TILE_ROWS; }
INLINE int stretch_begin(int item) { return item / TILE_ROWS * STRETCH; }

INLINE float exponential(float x) {
#if HAS_PTX
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
  return power;
#else
  return exp(x);
#endif
}

// Scales the products into the tile. A column that takes no part gets -inf, and a missing key NaN, which
// spoils the queries that see it.
STEP void store_scores(local Shared* shared, const Sums* products, float scale, int item) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const int column = own_column(item, index);
    const int token = shared->columns[column];
    const float bias = MAY_BE_PAGED && token == MISSING_KEY ? NAN : token < 0 ? -INFINITY : 0;
    store_rows(products->column[index] * scale + bias, shared->tile + column * TILE_ROWS, item);
  }
}

// A work-item lists every GROUP_SIZE-th column.
#define LISTED_COLUMNS ((TILE_COLUMNS + GROUP_SIZE - 1) / GROUP_SIZE)

typedef struct {
  uint column[LISTED_COLUMNS];
} Probes;

INLINE bool may_be_unseen(const Sweep* sweep, const Rules* rules, const Columns* columns) {
  return is_modified(rules, columns) && !sweep->rows_are_keys && columns->rows.y > 0;
}

// Comes first, so that other loads can share the wait.
STEP void load_probes(Probes* probes, const Sweep* sweep, const Rules* rules, const Columns* columns,
                      int item) {
  if (!may_be_unseen(sweep, rules, columns) || !has_plain_bias(rules, columns)) return;
  const int first_key = columns->band_begin + columns->first + item;
  UNROLL for (int index = 0; index < LISTED_COLUMNS; ++index) {
    probes->column[index] = load_probe(sweep, rules, columns, first_key + index * GROUP_SIZE);
  }
}

STEP void list_all_columns(local Shared* shared, const Sweep* sweep, const Matrix* matrix,
                           const Columns* columns, int item) {
  for (int column = item; column < TILE_COLUMNS; column += GROUP_SIZE)
    shared->columns[column] = column_token(sweep, matrix, columns, column);
}

INLINE bool needs_search(const Probes* probes, const Sweep* sweep, const Rules* rules,
                         const Columns* columns) {
  if (!may_be_unseen(sweep, rules, columns)) return false;
  if (!has_plain_bias(rules, columns)) return true;
  bool found = false;
  UNROLL for (int index = 0; index < LISTED_COLUMNS; ++index) found |= may_hide(probes->column[index]);
  return found;
}

// A key that no query sees takes no part, since it may hold NaN.
STEP void unlist_unseen(local Shared* shared, const Sweep* sweep, const Rules* rules, const Matrix* matrix,
                        const Columns* columns, int item) {
  NO_UNROLL for (int column = item; column < TILE_COLUMNS; column += GROUP_SIZE) {
    const int token = column_token(sweep, matrix, columns, column);
    if (token < 0 || is_seen(sweep, rules, columns, token)) continue;
    shared->columns[column] = -1;
#if MAY_BE_PAGED
    shared->places[column] = -1;
#endif
  }
}

STEP void list_columns(local Shared* shared, const Sweep* sweep, const Rules* rules, const Matrix* matrix,
                       const Columns* columns, int item) {
  Probes probes;
  load_probes(&probes, sweep, rules, columns, item);
  list_all_columns(shared, sweep, matrix, columns, item);
  if (needs_search(&probes, sweep, rules, columns))
    unlist_unseen(shared, sweep, rules, matrix, columns, item);
}
