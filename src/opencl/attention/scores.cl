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

// A key that no query sees takes no part, since it may hold NaN.
STEP void list_columns(local Shared* shared, const Sweep* sweep, const Rules* rules, const Matrix* matrix,
                       const Columns* columns, int item) {
  const bool may_be_unseen = is_modified(rules, columns) && !sweep->rows_are_keys && columns->rows.y > 0;
  for (int column = item; column < TILE_COLUMNS; column += GROUP_SIZE) {
    const int token = column_token(sweep, matrix, columns, column);
    const bool is_unseen = may_be_unseen && token >= 0 && !is_seen(sweep, rules, columns, token);
    shared->columns[column] = is_unseen ? -1 : token;
  }
}
