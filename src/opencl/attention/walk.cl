// Which rows and columns of the scores a work-group visits. A sweep makes one result, a row of it for each
// row of the scores. The rows are the queries of all heads that share a key head, or for dk and dv the keys.
// The columns are the other side: a band of tokens, and after them Longformer's global tokens.
#include "attention/sequence.cl"
#include "longformer/token_index.cl"

// The rows of one sequence and key head, and how they are shared out: each tile of them is `splits` tasks.
typedef struct {
  long item, origin, row_count, tiles;
  long first_partial;  // Among the rows of partial results.
  int kv_head, splits;
  float damping;
  TokenIndex tokens;
  Band band;  // Of its item.
} Matrix;

INLINE int rows_per_token(const Sweep* sweep) { return sweep->rows_are_keys ? 1 : sweep->group; }

STEP Matrix matrix_at(const Walk* walk, long index) {
  const Sweep* sweep = &walk->sweep;
  const long item = index / sweep->kv_heads;
  const Band band = band_of(walk, item);
  Matrix matrix = {item, band.rows.origin, sweep->row_count};
  matrix.band = band;
  matrix.kv_head = index - item * sweep->kv_heads;
  matrix.tokens = token_index_of(walk->token_index, item, sweep->k_len);
  if (sweep->gathers_rows) matrix.row_count = matrix.tokens.global_count;
  if (is_packed(sweep)) {
    matrix.row_count = (long)band.rows.count * rows_per_token(sweep);
    if (matrix.row_count < sweep->fewest_rows || matrix.row_count > sweep->most_rows) matrix.row_count = 0;
  }
  matrix.tiles = (matrix.row_count + sweep->tile_rows - 1) / sweep->tile_rows;
  matrix.first_partial = index * sweep->room;
  int splits = 1;
  if (MAY_BE_RAGGED && sweep->split_columns != INT_MAX && matrix.tiles > 0) {
    const long end = band.row_count > 0 ? min(band.row_count + band.last_shift, (long)band.column_count) : 0;
    const int seen = end - max(band.first_shift, 0L);
    int tasks = seen / sweep->split_columns;
    if (sweep->fair_splits > 0) {
      const int in_a_round = sweep->fair_splits * sweep->long_split;
      tasks = min(tasks, (seen + in_a_round - 1) / in_a_round * sweep->fair_splits);
    }
    splits = min(tasks / matrix.tiles, sweep->room / matrix.row_count);
    if (walk->kv_starts.data) {
      // It may fill a tile of partial results for each multiple of split_columns among its columns.
      const int all = (sweep->rows_are_keys ? sweep->q_len : sweep->k_len) / sweep->split_columns;
      matrix.first_partial =
          ((long)matrix.kv_head * all + (int)band.column_origin / sweep->split_columns) * sweep->tile_rows;
    }
  } else if (matrix.tiles > 0) {
    splits = sweep->workers / matrix.tiles;
  }
  matrix.splits = clamp(splits, 1, sweep->most_splits);
  matrix.damping = sweep->damping;
  if (MAY_BE_RAGGED && sweep->damping == 0) matrix.damping = ldexp(1.0F, clz(band.column_count) - 32);
  return matrix;
}

// A work-group takes every `step`-th task of a matrix, for one slice of the result's channels.
typedef struct {
  long matrix;
  int first_task, step, slice;
} Worker;

// A few matrices run side by side: their long tasks all start early, and their columns stay in the cache.
STEP Worker worker_at(const Walk* walk, long group) {
  const Sweep* sweep = &walk->sweep;
  const int abreast = 8;
  const long per_bunch = (long)sweep->workers * sweep->slices * abreast;
  const long first = group / per_bunch * abreast;
  const long count = min((long)abreast, sweep->matrices - first);
  const long turn = group % per_bunch / count;
  const Worker worker = {first + group % per_bunch % count, turn / sweep->slices, sweep->workers,
                         turn % sweep->slices};
  if (!is_packed(sweep)) return worker;
  const int4 listed = walk->packed_workers[worker.first_task];
  const Worker own = {(long)listed.x * sweep->kv_heads + worker.matrix, listed.y, listed.z, worker.slice};
  return own;
}

typedef struct {
  long first_row;
  int split;
  long partial_row;  // The first of its rows among the partial results.
} Task;

// Under a causal mask the last queries and the first keys take longest, so they come first.
INLINE Task task_at(const Sweep* sweep, const Matrix* matrix, int number) {
  const int turn = number / matrix->splits;
  const long first_row = (sweep->rows_are_keys ? turn : matrix->tiles - 1 - turn) * sweep->tile_rows;
  const int split = number % matrix->splits;
  const Task task = {first_row, split, matrix->first_partial + split * matrix->row_count + first_row};
  return task;
}

// A row's head and token. The token is -1 past the last row.
STEP int2 row_at(const Sweep* sweep, const Matrix* matrix, long row) {
  if (row >= matrix->row_count) return (int2)(0, -1);
  if (sweep->gathers_rows) return (int2)(matrix->kv_head, matrix->tokens.globals[row]);
  if (sweep->rows_are_keys || sweep->group == 1) return (int2)(matrix->kv_head, (int)row);
  const long token = row / sweep->group;
  return (int2)(matrix->kv_head * sweep->group + (int)(row - token * sweep->group), (int)token);
}

// The columns [first, end) that are left of one source: an item and a head. Queries have one source, and keys
// have all that share them. Column c is token band_begin + c if c < band_size, and else a global token.
// The splits take the tiles in turn, so that they share out evenly what a mask leaves.
typedef struct {
  long item;
  int head, source;
  Band band;
  int band_begin, band_size, first, end;
  int2 rows;       // The task's tokens, from x up to y.
  bool is_masked;  // The mask may change some score of the present tile.
  int plain_end;   // It is known to change none from there up to this column.
  bool valid;      // Of all sources so far.
} Columns;

INLINE Columns no_columns_yet(const Matrix* matrix) {
  Columns columns = {0};
  columns.source = -1;
  columns.valid = matrix->tokens.valid;
  return columns;
}

// Goes to the task's first tile of the source whose band `columns` has.
STEP void enter_source(Columns* columns, const Sweep* sweep, const Matrix* matrix, Task task,
                       int tile_columns) {
  const Band* band = &columns->band;
  columns->valid = columns->valid && band->valid;
  const long last_row = min(task.first_row + sweep->tile_rows, matrix->row_count) - 1;
  const int first_token = row_at(sweep, matrix, task.first_row).y;
  const int last_token = min(row_at(sweep, matrix, last_row).y, band->row_count - 1);
  const long begin = max(first_token + band->first_shift, 0L);
  const long end = min(last_token + band->last_shift + 1, (long)band->column_count);
  columns->rows = (int2)(first_token, last_token + 1);
  columns->band_begin = begin;
  columns->band_size = sweep->band_roles && first_token <= last_token ? max(end - begin, 0L) : 0;
  columns->first = task.split * tile_columns;
  columns->end = columns->band_size + (sweep->gathers_columns ? matrix->tokens.global_count : 0);
  columns->plain_end = 0;
}

// For rows that are queries.
STEP void enter_only_source(Columns* columns, const Sweep* sweep, const Matrix* matrix, Task task,
                            int tile_columns) {
  columns->item = matrix->item;
  columns->head = matrix->kv_head;
  columns->band = matrix->band;
  enter_source(columns, sweep, matrix, task, tile_columns);
}

// False if there is no other.
STEP bool enter_next_source(Columns* columns, const Walk* walk, const Matrix* matrix, Task task,
                            int tile_columns) {
  const Sweep* sweep = &walk->sweep;
  if (columns->source + 1 >= sweep->sources) return false;
  const int source = ++columns->source;
  columns->item = matrix->item + source / sweep->group;
  columns->head =
      sweep->rows_are_keys ? matrix->kv_head * sweep->group + source % sweep->group : matrix->kv_head;
  columns->band = band_of(walk, columns->item);
  enter_source(columns, sweep, matrix, task, tile_columns);
  return true;
}

INLINE void pass_tile(Columns* columns, const Matrix* matrix, int tile_columns) {
  columns->first += matrix->splits * tile_columns;
}

// The token of a column of the present tile, or -1 if it takes no part.
INLINE int column_token(const Sweep* sweep, const Matrix* matrix, const Columns* columns, int column) {
  const int place = columns->first + column;
  if (place >= columns->end) return -1;
  if (place >= columns->band_size) return matrix->tokens.globals[place - columns->band_size];
  const int token = columns->band_begin + place;
  return has_role(matrix->tokens, token, sweep->band_roles) ? token : -1;
}

// In the present tile a row does not see the columns below x, nor those from y on that are below z.
INLINE int3 hidden_columns(const Columns* columns, int row_token, int tile_columns) {
  const long in_band = clamp(columns->band_size - columns->first, 0, tile_columns);
  const long from_tile = (long)row_token - columns->band_begin - columns->first;
  const long first = row_token < columns->band.row_count ? from_tile + columns->band.first_shift : in_band;
  return (int3)((int)clamp(first, 0L, in_band),
                (int)clamp(from_tile + columns->band.last_shift + 1, 0L, in_band), (int)in_band);
}
