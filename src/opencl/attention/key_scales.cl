// The scales of 8-bit keys and values. Those of the keys multiply the products, and those of the values the
// weights, so no element is multiplied for them.
#include "attention/tiles.cl"

typedef struct {
  Operand rows;  // Of one channel. Absent where `all` serves.
  float all;
} RowScales;

#define ROW_SCALES(name) HEADS(name##_rows), float name##_all
#define AS_ROW_SCALES(name, form) \
  { make_operand(AS_HEADS(name##_rows), form, DTYPE_F32), name##_all }

// Those of a work-item's columns.
typedef struct {
  float column[ITEM_COLUMNS];
} ColumnScales;

// The scale of a column that takes no part is not read.
STEP void fetch_scales(ColumnScales* own, const local Shared* shared, const RowScales* scales,
                       const Columns* columns, int item) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const global char* address =
        scales->rows.view.data ? column_address(shared, &scales->rows, columns, own_column(item, index)) : 0;
    own->column[index] = address ? ELEMENT(float, address, 0) : scales->all;
  }
}

STEP void scale_products(Sums* products, const ColumnScales* scales) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) products->column[index] *= scales->column[index];
}

STEP void scale_weights(local Shared* shared, const ColumnScales* scales, int item) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    local float* line = shared->tile + own_column(item, index) * TILE_ROWS;
    store_rows(load_rows(line, item) * scales->column[index], line, item);
  }
}
