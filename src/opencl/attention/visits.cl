// A tile of one head's scores that is chosen by its place, and not by a sweep's walk.
#include "attention/score_gradients.cl"

typedef struct {
  long item;
  int head, query;  // Of the tile's rows, and the first of them.
  long next;        // Where the search for tiles goes on.
} Visit;

INLINE void enter_item(Columns* columns, const Walk* walk, long item) {
  columns->item = item;
  columns->band = band_of(walk, item);
  columns->valid = columns->valid && columns->band.valid;
  columns->end = columns->band_size = columns->band.column_count;
}

// The keys, from x up to y, that the band shows to any of the tile's queries.
INLINE long2 keys_in_band(const Visit* visit, const Band* band) {
  return (long2)(max(visit->query + band->first_shift, 0L),
                 min(visit->query + TILE_ROWS + band->last_shift, (long)band->column_count));
}

// Gives the tile the keys from `key` on, which may be negative. False if its queries see none of them.
INLINE bool enter_tile(Columns* columns, const Sweep* sweep, const Rules* rules, const Visit* visit,
                       int key) {
  const long2 keys = keys_in_band(visit, &columns->band);
  const long begin = max(keys.x, (long)key);
  const long end = min(keys.y, (long)key + TILE_COLUMNS);
  if (begin >= end) return false;
  columns->head = visit->head / sweep->group;
  columns->first = key;
  columns->is_masked = has_mask(rules);
  if (!has_mask(rules)) return true;
  const int2 rows = (int2)(visit->query, min(visit->query + TILE_ROWS, sweep->q_len));
  const Strip strip =
      strip_of(&rules->map, &rules->mask, sweep->kv_heads * sweep->group, visit->item, visit->head, 1, rows);
  return first_column_with(CELL_SHOWS, &rules->map.shape, strip, begin, end) < end;
}
