// A task's sums leave through the tile, so that neighbouring work-items write neighbouring channels.
#include "attention/results.cl"
#include "attention/scores.cl"

// Each column is rotated by its own amount, so that a row does not lie in one bank.
INLINE int rotated(int row, int column) { return column * TILE_ROWS + (row + 4 * column) % TILE_ROWS; }

STEP void store_rotated(local Shared* shared, const Sums* sums, int item) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const int column = own_column(item, index);
    *(local float4*)(shared->tile + rotated(own_row(item), column)) = sums->column[index].lo;
    *(local float4*)(shared->tile + rotated(own_row(item) + TILE_ROWS / 2, column)) = sums->column[index].hi;
  }
}

INLINE bool row_takes_part(const Sweep* sweep, const Matrix* matrix, int2 row) {
  return row.y >= 0 && sweep->row_roles && has_role(matrix->tokens, row.y, sweep->row_roles);
}

// Multiplies each row by its factor in notes[0]. A factor of 0 gives zeros, whatever the sums hold.
STEP void write_rows(local Shared* shared, const Results* results, const Sweep* sweep,
                     const global float* scales, const Matrix* matrix, const Task* task, int slice,
                     int item) {
  for (int column = item % TILE_COLUMNS; column < TILE_COLUMNS; column += GROUP_SIZE) {
    const int channel = slice * TILE_COLUMNS + column;
    if (channel >= sweep->width) break;
    const float scale = !sweep->scales_result ? 1 : scales ? scales[channel] : sweep->scale;
    const int count = min(matrix->row_count - task->first_row, (long)TILE_ROWS);
    for (int row = item / TILE_COLUMNS; row < count; row += (GROUP_SIZE + TILE_COLUMNS - 1) / TILE_COLUMNS) {
      const float factor = shared->notes[0][row];
      const float value = factor == 0 ? 0 : shared->tile[rotated(row, column)] * factor * scale;
      if (matrix->splits > 1) {
        partial_row(results, sweep, task->partial_row + row)[channel] = value;
      } else {
        write_result(value, results, sweep, matrix->origin, shared->rows[row], task->first_row + row,
                     channel);
      }
    }
  }
}
