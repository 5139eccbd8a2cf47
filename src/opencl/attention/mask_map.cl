// What a mask does to each cell of the scores, in a byte. mask_map.h explains the layout.
#include "attention/steps.cl"

#define CELL_SHOWS 1   // Some query sees some key.
#define CELL_ALTERS 2  // Some score is hidden, or has something added.

typedef struct {
  int cell_rows, cell_columns, lines, line_words;
} MapShape;

typedef struct {
  const global ulong* words;
  MapShape shape;
} MaskMap;

// The lines of cells that a task's rows touch, in each of its heads.
typedef struct {
  const global ulong* words;
  int lines, heads;
} Strip;

// Of `head_count` heads from `head` on, and the tokens from rows.x up to rows.y.
INLINE Strip strip_of(const MaskMap* map, const Heads* mask, int all_heads, long item, int head,
                      int head_count, int2 rows) {
  const bool by_head = mask->head_stride != 0;
  const long own_item = mask->batch_stride != 0 ? item : 0;
  const long matrix = by_head ? own_item * all_heads + head : own_item;
  const int first = (uint)rows.x / map->shape.cell_rows;
  const Strip strip = {map->words + (matrix * map->shape.lines + first) * map->shape.line_words,
                       (uint)(rows.y - 1) / map->shape.cell_rows - first + 1, by_head ? head_count : 1};
  return strip;
}

// The first of the column tokens [begin, end) that lies in a cell with this flag, or else `end`.
INLINE int first_column_with(int flag, const MapShape* shape, Strip strip, int begin, int end) {
  const uint first = (uint)begin / shape->cell_columns;
  const uint last = (uint)(end - 1) / shape->cell_columns;
  const ulong flags = flag * 0x0101010101010101UL;
  ulong wanted = flags << first % 8 * 8;
  NO_UNROLL for (uint word = first / 8; word <= last / 8; ++word, wanted = flags) {
    ulong found = 0;
    NO_UNROLL for (int head = 0; head < strip.heads; ++head) {
      const global ulong* words = strip.words + (long)head * shape->lines * shape->line_words + word;
      NO_UNROLL for (int line = 0; line < strip.lines; ++line) found |= words[(long)line * shape->line_words];
    }
    found &= wanted;
    if (!found) continue;
    const uint cell = word * 8 + (63 - (int)clz(found & -found)) / 8;
    return cell > last ? end : max((int)cell * shape->cell_columns, begin);
  }
  return end;
}
