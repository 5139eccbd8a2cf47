// A work-group owns one tile of dmask, and visits every tile of the scores that the mask broadcasts it to.
#include "attention/score_gradients.cl"

// By axis: items, heads, tiles of queries and tiles of keys. Of each pair one is 1.
typedef struct {
  long owned[4], summed[4];
} Axes;

INLINE long4 unravel(long index, const long* sizes) {
  const long rows = index / sizes[3];
  const long heads = rows / sizes[2];
  return (long4)(heads / sizes[1], heads % sizes[1], rows % sizes[2], index % sizes[3]);
}

// Moves `step` on to the first tile from there that the band reaches, and returns where it lies.
STEP long4 seek_tile(long* step, long steps, Columns* columns, const Walk* walk, const Axes* axes,
                     long4 own) {
  long4 place = own;
  for (; *step < steps; ++*step) {
    place = own + unravel(*step, axes->summed);
    const Band band = columns->band = band_of(walk, place.x);
    columns->valid = columns->valid && band.valid;
    columns->item = place.x;
    columns->head = place.y / walk->sweep.group;
    columns->first = place.w * TILE_COLUMNS;
    columns->end = columns->band_size = band.column_count;
    const long begin = max(place.z * TILE_ROWS + band.first_shift, (long)columns->first);
    const long end = min((place.z + 1) * TILE_ROWS + band.last_shift,
                         (long)min(columns->first + TILE_COLUMNS, columns->end));
    if (begin < end) break;
  }
  return place;
}

// The tile's sums, over its rows or columns too where the mask has only one.
STEP void write_mask_tile(local Shared* shared, const Sweep* sweep, const Heads* dmask, long4 own, bool valid,
                          int item) {
  const int summed_rows = dmask->token_stride == 0 ? TILE_ROWS : 1;
  const int summed_columns = dmask->channel_stride == 0 ? TILE_COLUMNS : 1;
  const int columns = TILE_COLUMNS / summed_columns;
  for (int element = item; element < TILE_ROWS / summed_rows * columns; element += GROUP_SIZE) {
    const long query = own.z * TILE_ROWS + element / columns;
    const long key = own.w * TILE_COLUMNS + element % columns;
    if (query >= sweep->q_len || key >= sweep->k_len) continue;
    float sum = valid ? 0 : NAN;
    for (int term = 0; term < summed_rows * summed_columns; ++term) {
      sum += shared->tile[rotated(element / columns + term / summed_columns,
                                  element % columns + term % summed_columns)];
    }
    store(sum, dmask->data, heads_offset(*dmask, own.x, own.y, query) + key * dmask->channel_stride,
          dmask->dtype);
  }
}

kernel GROUP_OF(GROUP_SIZE) void sum_mask_gradient(WALK, RULES, OPERANDS, Axes axes, HEADS(dmask)) {
  local Shared shared;
  const int item = get_local_id(0);
  const Walk walk = AS_WALK;
  const Rules rules = AS_RULES;
  const Operands operands = AS_OPERANDS;
  const Heads dmask = AS_HEADS(dmask);
  const long4 own = unravel(get_group_id(0), axes.owned);
  const long steps = axes.summed[0] * axes.summed[1] * axes.summed[2] * axes.summed[3];
  Matrix matrix = matrix_at(&walk, 0);
  Columns columns = no_columns_yet(&matrix);
  Sums sums;
  clear(&sums);
  for (long step = 0;; ++step) {
    const long4 place = seek_tile(&step, steps, &columns, &walk, &axes, own);
    if (step == steps) break;
    matrix.origin = place.x;
    const long query = place.z * TILE_ROWS + item;
    if (item < TILE_ROWS) shared.rows[item] = (int2)((int)place.y, query < sweep.q_len ? (int)query : -1);
    fill_tile(&shared, &sweep, &rules, &operands, &matrix, 0, &columns, false, item);
    UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
      sums.column[index] += load_rows(shared.tile + own_column(item, index) * TILE_ROWS, item);
    }
  }
  sync_group();
  store_rotated(&shared, &sums, item);
  sync_group();
  write_mask_tile(&shared, &sweep, &dmask, own, columns.valid && rules.dropout.valid, item);
}
