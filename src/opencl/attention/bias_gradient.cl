// The tiles of diagonal d have their first key d * TILE_COLUMNS past the position of their first query, so
// they all hold the same distances. A work-group owns a diagonal of one head, for a part of the items and
// queries. Those that lie wholly beyond the bias's reach are alike, and a few work-groups take them in turn.
#include "attention/visits.cl"

// As in modifier_gradients.cc.
typedef struct {
  long items;
  int near, far, item_parts, query_parts;
} Diagonals;

// A work-group leaves a sum for each distance in a tile, and then their totals for the first and the last
// column of the bias.
#define DISTANCES (TILE_ROWS + TILE_COLUMNS - 1)
#define SLOTS (DISTANCES + 2)

INLINE int outermost(const Diagonals* diagonals) { return diagonals->near + diagonals->far; }
INLINE int owner_count(const Diagonals* diagonals) { return 2 * outermost(diagonals) + 1; }
INLINE int part_count(const Diagonals* diagonals) { return diagonals->item_parts * diagonals->query_parts; }

// Work-groups are numbered by head, part and diagonal.
typedef struct {
  int head, first_item, first_query, diagonal;
} Owner;

INLINE Owner owner_at(const Diagonals* diagonals, long group) {
  const long line = group / owner_count(diagonals);
  const int part = line % part_count(diagonals);
  const Owner owner = {line / part_count(diagonals), part % diagonals->item_parts,
                       part / diagonals->item_parts * TILE_ROWS,
                       group % owner_count(diagonals) - outermost(diagonals)};
  return owner;
}

// A visit's `next` is the lowest diagonal that is left for its queries.
STEP Visit first_diagonal_visit(const Diagonals* diagonals, long group) {
  const Owner owner = owner_at(diagonals, group);
  const Visit visit = {owner.first_item, owner.head, owner.first_query, INT_MIN};
  return visit;
}

INLINE int diagonal_of(long distance) {
  return (distance - (distance < 0 ? TILE_COLUMNS - 1 : 0)) / TILE_COLUMNS;
}

STEP bool seek_diagonal_tile(Visit* visit, Columns* columns, const Walk* walk, const Rules* rules,
                             const Diagonals* diagonals, long group) {
  const Owner owner = owner_at(diagonals, group);
  const int lowest = owner.diagonal < -diagonals->near ? INT_MIN : owner.diagonal;
  const int highest = owner.diagonal > diagonals->near ? INT_MAX : owner.diagonal;
  const int step = diagonals->far;
  for (; visit->item < diagonals->items;
       visit->item += diagonals->item_parts, visit->query = owner.first_query) {
    enter_item(columns, walk, visit->item);
    for (; visit->query < columns->band.row_count;
         visit->query += diagonals->query_parts * TILE_ROWS, visit->next = INT_MIN) {
      const long position = (long)visit->query + columns->band.position;
      const long2 distances = keys_in_band(visit, &columns->band) - position;
      const int last = min(diagonal_of(distances.y - 1), highest);
      const int first = max(max(diagonal_of(distances.x), lowest), (int)visit->next);
      if (first > last) continue;
      for (int own = first + ((owner.diagonal - first) % step + step) % step; own <= last; own += step) {
        visit->next = own + 1;
        if (enter_tile(columns, &walk->sweep, rules, visit, position + (long)own * TILE_COLUMNS)) return true;
      }
    }
  }
  return false;
}

// From the rotated tile to row_chunk.
STEP void sum_distances(local Shared* shared, bool valid, int item) {
  for (int slot = item; slot < DISTANCES; slot += GROUP_SIZE) {
    const int distance = slot - (TILE_ROWS - 1);
    float sum = valid ? 0 : NAN;
    for (int row = max(-distance, 0); row < min(TILE_COLUMNS - distance, TILE_ROWS); ++row)
      sum += shared->tile[rotated(row, row + distance)];
    shared->row_chunk[slot] = sum;
  }
}

STEP void write_distances(const local Shared* shared, global float* parts, const Diagonals* diagonals,
                          int reach, long group, int item) {
  const int first_distance = owner_at(diagonals, group).diagonal * TILE_COLUMNS - (TILE_ROWS - 1);
  for (int slot = item; slot < SLOTS; slot += GROUP_SIZE) {
    float sum = slot < DISTANCES ? shared->row_chunk[slot] : 0;
    for (int other = 0; other < (slot < DISTANCES ? 0 : DISTANCES); ++other) {
      const int column = reach + clamp(first_distance + other, -reach, reach);
      if (column == (slot == DISTANCES ? 0 : 2 * reach)) sum += shared->row_chunk[other];
    }
    parts[group * SLOTS + slot] = sum;
  }
}

// A work-group has a column of one row of the table, which `heads` heads share.
kernel GROUP_OF(GROUP_SIZE) void join_distances(READ_ONLY(parts), Diagonals diagonals, int reach, long heads,
                                                HEADS(table)) {
  local float scratch[GROUP_SIZE];
  const long row = get_group_id(0) / (2 * reach + 1);
  const int column = get_group_id(0) % (2 * reach + 1);
  const long lines = heads * part_count(&diagonals);
  const int line_size = owner_count(&diagonals);
  const global float* parts = AS_POINTER(const float, parts) + row * lines * line_size * SLOTS;
  float sum = 0;
  if (column == 0 || column == 2 * reach) {
    for (long group = get_local_id(0); group < lines * line_size; group += GROUP_SIZE)
      sum += parts[group * SLOTS + DISTANCES + (column > 0)];
  } else {
    // Two neighbouring diagonals may hold a distance.
    const int diagonal = diagonal_of(column - reach + TILE_ROWS - 1);
    const int slot = column - reach + TILE_ROWS - 1 - diagonal * TILE_COLUMNS;
    for (long line = get_local_id(0); line < lines; line += GROUP_SIZE) {
      const global float* own = parts + (line * line_size + diagonal + outermost(&diagonals)) * SLOTS + slot;
      sum += own[0] + (slot + TILE_COLUMNS < DISTANCES ? own[TILE_COLUMNS - SLOTS] : 0);
    }
  }
  sum = group_sum(sum, GROUP_SIZE, scratch);
  const Heads table = AS_HEADS(table);
  if (get_local_id(0) == 0)
    store(sum, table.data, row * table.head_stride + column * table.channel_stride, table.dtype);
}
