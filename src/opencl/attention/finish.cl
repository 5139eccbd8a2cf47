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

// A row's sum times its factor in notes[0]. A factor of 0 gives zero, whatever the sum holds.
INLINE float finished(const local Shared* shared, int row, int column, float scale) {
  const float factor = shared->notes[0][row];
  const float value = shared->tile[rotated(row, column)] * factor * scale;
  return factor == 0 ? 0 : value;
}

STEP void write_rows(local Shared* shared, const Results* results, const Sweep* sweep,
                     const global float* scales, const Matrix* matrix, const Task* task, int slice,
                     int item) {
  const int count = min(matrix->row_count - task->first_row, (long)TILE_ROWS);
  const int row_step = (GROUP_SIZE + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const Heads view = results->view;
  // The usual result has a loop without tests, whose stores can follow each other closely.
  const bool only_stores_floats = matrix->splits == 1 && view.dtype == DTYPE_F32 &&
                                  !results->remainder.data && !sweep->accumulates &&
                                  !sweep->result_is_by_rank;
  for (int column = item % TILE_COLUMNS; column < TILE_COLUMNS; column += GROUP_SIZE) {
    const int channel = slice * TILE_COLUMNS + column;
    if (channel >= sweep->width) break;
    const float scale = !sweep->scales_result ? 1 : scales ? scales[channel] : sweep->scale;
    if (only_stores_floats) {
      UNROLL_BY_8 for (int row = item / TILE_COLUMNS; row < count; row += row_step) {
        const long offset = heads_offset(view, matrix->origin, shared->rows[row].x, shared->rows[row].y);
        ELEMENT(float, view.data, offset + channel * view.channel_stride) =
            finished(shared, row, column, scale);
      }
      continue;
    }
    for (int row = item / TILE_COLUMNS; row < count; row += row_step) {
      const float value = finished(shared, row, column, scale);
      if (matrix->splits > 1) {
        partial_row(results, sweep, task->partial_row + row)[channel] = value;
      } else {
        write_result(value, results, sweep, matrix->origin, shared->rows[row], task->first_row + row,
                     channel);
      }
    }
  }
}
