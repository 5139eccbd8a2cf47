// Looks through a mask once, and leaves its maps.
#include "attention/mask_map.cl"

// As in mask_map.cc.
typedef struct {
  long cells;
  int heads, rows, columns, cell_rows, cell_columns, is_aligned;
} Survey;

// Four bytes of elements that hide their keys, and of those that leave the scores as they are.
INLINE uint2 telling_words(int dtype) {
  return dtype == DTYPE_BOOL   ? (uint2)(0, 0x01010101)
         : dtype == DTYPE_F16  ? (uint2)(0xFC00FC00, 0)
         : dtype == DTYPE_BF16 ? (uint2)(0xFF80FF80, 0)
                               : (uint2)(0xFF800000, 0);
}

// The element, repeated to fill a word.
INLINE uint element_word(const global char* row, long index, int size) {
  return size == 1   ? ELEMENT(uchar, row, index) * 0x01010101U
         : size == 2 ? ELEMENT(ushort, row, index) * 0x00010001U
                     : ELEMENT(uint, row, index);
}

// The bits in which some of `count` elements differ from each of the telling words.
INLINE uint2 differences(const global char* row, const Heads* mask, int count, bool is_aligned) {
  const uint2 telling = telling_words(mask->dtype);
  const int size = SIZE_OF(mask->dtype);
  const int vectors = is_aligned ? count * size / 16 : 0;
  uint2 found = 0;
  for (int vector = 0; vector < vectors; ++vector) {
    const uint4 words = ELEMENT(uint4, row, vector);
    found |= (words.x ^ telling) | (words.y ^ telling) | (words.z ^ telling) | (words.w ^ telling);
  }
  for (int index = vectors * 16 / size; index < count; ++index)
    found |= element_word(row, index * mask->channel_stride, size) ^ telling;
  return found;
}

INLINE void write_cell(uchar flags, global uchar* map, MapShape shape, long matrix, int line, int cell) {
  map[(matrix * shape.lines + line) * shape.line_words * 8 + cell] = flags;
}

// A work-item has a cell. The second map may be absent.
kernel void survey_mask(HEADS(mask), Survey survey, BUFFER(by_queries), MapShape shape_by_queries,
                        BUFFER(by_keys), MapShape shape_by_keys) {
  if (global_item() >= survey.cells) return;
  const Heads mask = AS_HEADS(mask);
  const long line = global_item() / shape_by_keys.lines;
  const long matrix = line / shape_by_queries.lines;
  const int query_cell = line - matrix * shape_by_queries.lines;
  const int key_cell = global_item() - line * shape_by_keys.lines;
  const int first_column = key_cell * survey.cell_columns;
  const int columns = min(survey.cell_columns, survey.columns - first_column);
  const long first = heads_offset(mask, matrix / survey.heads, matrix % survey.heads, 0) +
                     first_column * mask.channel_stride;
  const int end = min((query_cell + 1) * survey.cell_rows, survey.rows);
  uint2 found = 0;
  // One row settles a cell of a dense bias.
  for (int row = query_cell * survey.cell_rows; row < end && !(found.x && found.y); ++row) {
    found |= differences(mask.data + (first + row * mask.token_stride) * SIZE_OF(mask.dtype), &mask, columns,
                         survey.is_aligned);
  }
  const uchar flags = (found.x ? CELL_SHOWS : 0) | (found.y ? CELL_ALTERS : 0);
  write_cell(flags, AS_POINTER(uchar, by_queries), shape_by_queries, matrix, query_cell, key_cell);
  if (by_keys_buffer)
    write_cell(flags, AS_POINTER(uchar, by_keys), shape_by_keys, matrix, key_cell, query_cell);
}
