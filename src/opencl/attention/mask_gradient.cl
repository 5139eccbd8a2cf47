// A work-group owns one tile of dmask, and visits the tiles of the scores that the mask broadcasts it to.
// Where dmask has too few tiles to fill the device, each has several work-groups, which take those in turn.
#include "attention/visits.cl"

// As in modifier_gradients.cc.
typedef struct {
  long owned[4], summed[4];
  long parts, part_stride;
} Axes;

INLINE long4 unravel(long index, const long* sizes) {
  const long rows = index / sizes[3];
  const long heads = rows / sizes[2];
  return (long4)(heads / sizes[1], heads % sizes[1], rows % sizes[2], index % sizes[3]);
}

STEP Visit first_mask_visit(const Axes* axes, long group) {
  const Visit visit = {0, 0, 0, group % axes->parts};
  return visit;
}

STEP bool seek_mask_tile(Visit* visit, Columns* columns, const Walk* walk, const Rules* rules,
                         const Axes* axes, long group) {
  const long4 own = unravel(group / axes->parts, axes->owned);
  while (visit->next < axes->summed[0] * axes->summed[1] * axes->summed[2] * axes->summed[3]) {
    const long4 place = own + unravel(visit->next, axes->summed);
    const Visit found = {place.x, place.y, place.z * TILE_ROWS, visit->next + axes->parts};
    *visit = found;
    enter_item(columns, walk, visit->item);
    if (enter_tile(columns, &walk->sweep, rules, visit, place.w * TILE_COLUMNS)) return true;
  }
  return false;
}

// The tile's sums, over its rows or columns too where the mask has only one.
STEP void write_mask_tile(local Shared* shared, const Sweep* sweep, const Heads* dmask, const Axes* axes,
                          long group, bool valid, int item) {
  const long4 own = unravel(group / axes->parts, axes->owned);
  const long first = group % axes->parts * axes->part_stride + heads_offset(*dmask, own.x, own.y, 0);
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
    store(sum, dmask->data, first + query * dmask->token_stride + key * dmask->channel_stride, dmask->dtype);
  }
}

typedef struct {
  long size[4];
} Shape;

// The parts are dense, each of this shape. A work-item has an element.
kernel void join_mask_parts(READ_ONLY(parts), Axes axes, Shape shape, HEADS(dmask)) {
  if (global_item() >= axes.part_stride) return;
  float sum = 0;
  UNROLL_BY_8 for (long part = 0; part < axes.parts; ++part) {
    sum += AS_POINTER(const float, parts)[part * axes.part_stride + global_item()];
  }
  const Heads dmask = AS_HEADS(dmask);
  const long4 place = unravel(global_item(), shape.size);
  store(sum, dmask.data, heads_offset(dmask, place.x, place.y, place.z) + place.w * dmask.channel_stride,
        dmask.dtype);
}
