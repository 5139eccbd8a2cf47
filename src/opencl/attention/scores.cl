// From products to scores. Between the two products of a tile each work-item has a stretch of one row of it.
#include "attention/tiles.cl"

#define STRETCHES (GROUP_SIZE / TILE_ROWS)
#define STRETCH (TILE_COLUMNS / STRETCHES)

INLINE int stretch_row(int item) { return item % TILE_ROWS; }
INLINE int stretch_begin(int item) { return item / TILE_ROWS * STRETCH; }

typedef struct {
  Heads mask;
  DropoutRule dropout;
  const global float* scales;  // Of q's channels, or null.
} Rules;

#define RULES HEADS(mask), DROPOUT(dropout), READ_ONLY(scales)
#define AS_RULES \
  { AS_HEADS(mask), AS_DROPOUT(dropout), AS_POINTER(const float, scales) }

INLINE float exponential(float x) {
#if HAS_PTX
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
  return power;
#else
  return exp(x);
#endif
}

// Scales the products into the tile. A column that takes no part gets -inf, and a missing key NaN, which
// spoils the queries that see it.
STEP void store_scores(local Shared* shared, const Sums* products, float scale, int item) {
  UNROLL for (int index = 0; index < ITEM_COLUMNS; ++index) {
    const int column = own_column(item, index);
    const int token = shared->columns[column];
    const float bias = MAY_BE_PAGED && token == MISSING_KEY ? NAN : token < 0 ? -INFINITY : 0;
    store_rows(products->column[index] * scale + bias, shared->tile + column * TILE_ROWS, item);
  }
}

// -inf hides a key whatever its score.
INLINE float biased(float score, float bias) { return bias == -INFINITY ? bias : score + bias; }

INLINE float masked(float score, Heads mask, long offset) {
  if (mask.dtype == DTYPE_BOOL) return ELEMENT(uchar, mask.data, offset) ? score : -INFINITY;
  if (mask.dtype == DTYPE_F32) return biased(score, ELEMENT(float, mask.data, offset));
  const ushort bits = ELEMENT(ushort, mask.data, offset);
  return biased(score, mask.dtype == DTYPE_F16 ? from_f16(bits) : from_bf16(bits));
}

// Whether the mask shows a key to any of the task's queries, in any head that shares it.
STEP bool mask_shows_key(const Sweep* sweep, Heads mask, const Columns* columns, int key) {
  const int last = min(columns->queries.y - 1L, key - columns->band.first_shift);
  const int first =
      mask.token_stride == 0 ? last : max((long)columns->queries.x, key - columns->band.last_shift);
  for (int member = 0; member < (mask.head_stride == 0 ? 1 : sweep->group); ++member) {
    const long start = heads_offset(mask, columns->item, columns->head * sweep->group + member, 0) +
                       key * mask.channel_stride;
    // One query usually settles it. After that, several loads are under way at once.
    if (masked(0, mask, start + last * mask.token_stride) != -INFINITY) return true;
    for (int query = first; query < last; query += 8) {
      bool shows = false;
      UNROLL_BY_8 for (int step = 0; step < 8; ++step) {
        shows |= masked(0, mask, start + min(query + step, last) * mask.token_stride) != -INFINITY;
      }
      if (shows) return true;
    }
  }
  return false;
}

// A key that no query sees takes no part, since it may hold NaN.
STEP void list_columns(local Shared* shared, const Sweep* sweep, const Rules* rules, const Matrix* matrix,
                       const Columns* columns, int item) {
  const bool may_be_unseen = rules->mask.data && columns->queries.y > 0;
  for (int column = item; column < TILE_COLUMNS; column += GROUP_SIZE) {
    const int token = column_token(sweep, matrix, columns, column);
    const bool is_unseen = may_be_unseen && token >= 0 && !mask_shows_key(sweep, rules->mask, columns, token);
    shared->columns[column] = is_unseen ? -1 : token;
  }
}

// Neighbouring keys share a block of the generator, which is kept.
typedef struct {
  ulong first;
  uint4 words;
} DropoutBlock;

#define NO_DROPOUT_BLOCK \
  { 1, (uint4)(0) }

INLINE bool keeps_weight(DropoutBlock* block, DropoutRule rule, const Sweep* sweep, long item, int head,
                         int query, int key) {
  const ulong matrix = item * sweep->kv_heads * sweep->group + head;
  const ulong index = (((matrix << 22) + query) << 22) + key;
  if (block->first != (index & ~3UL)) {
    block->first = index & ~3UL;
    block->words = dropout_words(rule, block->first);
  }
  return word_keeps(rule, block->words, index);
}
