// What a sweep is given, and where each of its sequences lies: the mirror of backend/attention/sequence.h.
#include "attention/steps.cl"

// As in parameters.h, which explains the fields.
typedef struct {
  int channels;
  uchar is_aligned, is_by_rank, is_scaled, is_paged;
} OperandForm;

typedef struct {
  long matrices, row_count, left, right, q_offset;
  long most_rows, worker_rows;
  int room, fewest_rows, fair_splits, long_split;
  int kv_heads, group, sources, q_len, k_len;
  int packed_count, split_columns, own_workers;
  int tile_rows, workers, slices, most_splits, width;
  uchar aligns_last, rows_are_keys, row_roles, gathers_rows, band_roles, gathers_columns;
  uchar result_is_by_rank, accumulates, scales_result, products;
  float scale, softcap, damping;
  OperandForm row_forms[2], column_forms[2];
} Sweep;

typedef struct {
  Sweep sweep;
  Vector q_offsets, kv_lengths, q_starts, kv_starts;
  const global int* token_index;      // Null but for Longformer.
  const global int4* packed_workers;  // As list_workers leaves them.
} Walk;

#define WALK                                                                               \
  Sweep sweep, VECTOR(q_offsets), VECTOR(kv_lengths), VECTOR(q_starts), VECTOR(kv_starts), \
      READ_ONLY(token_index), READ_ONLY(packed_workers)
#define AS_WALK                                                                                    \
  {                                                                                                \
    sweep, AS_VECTOR(q_offsets), AS_VECTOR(kv_lengths), AS_VECTOR(q_starts), AS_VECTOR(kv_starts), \
        AS_POINTER(const int, token_index), AS_POINTER(const int4, packed_workers)                 \
  }

// The host defines MAY_BE_RAGGED as 0 only if all matrices have the same tasks.
INLINE bool is_packed(const Sweep* sweep) { return MAY_BE_RAGGED && sweep->packed_count > 0; }

// A sequence's queries or its keys.
typedef struct {
  long origin;
  int count, is_in_order;
} Stretch;

INLINE Stretch stretch_of(const Walk* walk, long item, bool of_keys) {
  const int tokens = of_keys ? walk->sweep.k_len : walk->sweep.q_len;
  Stretch stretch = {item, tokens, true};
  Vector starts = walk->q_starts;
  if (of_keys) starts = walk->kv_starts;
  if (!is_packed(&walk->sweep) || !starts.data) return stretch;
  const int count = walk->sweep.packed_count;
  const long begin = item > count ? 0 : vector_integer(starts, item);
  const long end = item == count ? tokens : vector_integer(starts, item > count ? 0 : item + 1);
  stretch.origin = clamp(begin, 0L, (long)tokens);
  stretch.count = clamp(end, stretch.origin, (long)tokens) - stretch.origin;
  stretch.is_in_order = 0 <= begin && begin <= end && end <= tokens;
  return stretch;
}

// The row of token i sees the columns from i + first_shift to i + last_shift, if both are below their counts.
typedef struct {
  long first_shift, last_shift;
  int row_count, column_count;
  bool valid;
  long q_origin, column_origin;
  Stretch rows;  // With the keys that a length hides.
  int position;  // Of query 0 among the keys. Past 2^30 either way all distances are beyond any reach.
} Band;

// As KeyVisibility::pattern, and seen from the keys where they are the rows.
INLINE Band band_of(const Walk* walk, long item) {
  const Sweep* sweep = &walk->sweep;
  const Stretch queries = stretch_of(walk, item, false);
  const Stretch keys = stretch_of(walk, item, true);
  const bool is_margin = is_packed(sweep) && item >= sweep->packed_count;
  const long length = is_margin               ? 0
                      : walk->kv_lengths.data ? vector_integer(walk->kv_lengths, item)
                                              : keys.count;
  const bool valid = length >= 0 && length <= keys.count && queries.is_in_order && keys.is_in_order;
  long offset = sweep->q_offset;
  if (is_packed(sweep) && sweep->aligns_last) {
    offset = (valid ? length : 0) - queries.count;
  } else if (walk->q_offsets.data && valid && !is_margin) {
    offset += vector_integer(walk->q_offsets, item);
  }
  const long lowest = -queries.count;
  const long highest = keys.count;
  const long first = sweep->left < 0 || offset < LONG_MIN + sweep->left
                         ? lowest
                         : clamp(offset - sweep->left, lowest, highest);
  const long last = sweep->right < 0 || offset > LONG_MAX - sweep->right
                        ? highest
                        : clamp(offset + sweep->right, lowest, highest);
  const int key_count = valid ? length : 0;
  const int position = clamp(offset, -(1L << 30), 1L << 30);
  const Band from_queries = {first,          last,        queries.count, key_count, valid,
                             queries.origin, keys.origin, queries,       position};
  const Band from_keys = {-last,          -first,         key_count, queries.count, valid,
                          queries.origin, queries.origin, keys,      position};
  if (sweep->rows_are_keys) return from_keys;
  return from_queries;
}

// Where a query's terms are. They lie as in an lse.
INLINE long terms_index(const Sweep* sweep, long q_origin, int2 query) {
  const long origin_stride = is_packed(sweep) ? 1 : (long)sweep->kv_heads * sweep->group * sweep->q_len;
  return q_origin * origin_stride + (long)query.x * sweep->q_len + query.y;
}
