// What a call does to its scores. The *modifiers* are the mask and the distance bias; the host defines
// MAY_BE_MODIFIED as 0 only if it has neither, and MAY_BE_MASKED only if it has no mask. Unless BIAS_TYPE
// is ANY_TYPE, it promises a bias of that type whose entries are neighbours.
#include "attention/mask_map.cl"
#include "attention/walk.cl"
#include "attention/weight_dropout.cl"

// These two are as in parameters.h.
typedef struct {
  uint multiplier;
  int shift;
} Divisor;

typedef struct {
  Divisor mask_queries, mask_keys;
  MapShape map;
  int reach;
} ModifierSizes;

typedef struct {
  Heads mask, bias;
  Divisor mask_queries, mask_keys;
  int reach;
  MaskMap map;
  WeightDropout dropout;
  const global float* scales;  // Of q's channels, or null.
} Rules;

INLINE Heads as_promised(Heads bias) {
  if (BIAS_TYPE != ANY_TYPE) {
    bias.dtype = BIAS_TYPE;
    bias.channel_stride = 1;
  }
  return bias;
}

#define RULES \
  HEADS(mask), HEADS(bias), ModifierSizes sizes, READ_ONLY(map), DROPOUT(dropout), READ_ONLY(scales)
#define AS_RULES                                                                                   \
  {                                                                                                \
    AS_HEADS(mask), as_promised(AS_HEADS(bias)), sizes.mask_queries, sizes.mask_keys, sizes.reach, \
        {AS_POINTER(const ulong, map), sizes.map}, make_weight_dropout(AS_DROPOUT(dropout)),       \
        AS_POINTER(const float, scales)                                                            \
  }

INLINE bool has_mask(const Rules* rules) { return MAY_BE_MASKED && rules->mask.data; }
INLINE bool has_bias(const Rules* rules) {
  return BIAS_TYPE != ANY_TYPE || (MAY_BE_MODIFIED && rules->bias.data);
}
INLINE bool is_masked(const Columns* columns) { return MAY_BE_MASKED && columns->is_masked; }
INLINE bool is_modified(const Rules* rules, const Columns* columns) {
  return is_masked(columns) || has_bias(rules);
}

INLINE long8 divided(int8 tokens, Divisor divisor) {
  return convert_long8(convert_ulong8(as_uint8(tokens)) * divisor.multiplier >> divisor.shift);
}

#define EIGHT_STEPS (int8)(0, 1, 2, 3, 4, 5, 6, 7)
#define GATHERED(T, data, at)                                                                                \
  (T##8)(ELEMENT(T, data, at.s0), ELEMENT(T, data, at.s1), ELEMENT(T, data, at.s2), ELEMENT(T, data, at.s3), \
         ELEMENT(T, data, at.s4), ELEMENT(T, data, at.s5), ELEMENT(T, data, at.s6), ELEMENT(T, data, at.s7))

// What eight elements add to their scores. The type is tested once, so that all loads are under way together.
INLINE float8 load_biases(const Heads* view, long8 offsets, bool are_neighbours) {
  const int size = SIZE_OF(view->dtype);
  float8 values;
  if (are_neighbours && ((size_t)view->data + offsets.s0 * size & 4 * size - 1) == 0) {
    values =
        (float8)(load4(view->data, offsets.s0, view->dtype), load4(view->data, offsets.s0 + 4, view->dtype));
  } else if (view->dtype == DTYPE_F32) {
    values = GATHERED(float, view->data, offsets);
  } else if (view->dtype == DTYPE_BOOL) {
    values = convert_float8(GATHERED(uchar, view->data, offsets));
  } else {
    const ushort8 bits = GATHERED(ushort, view->data, offsets);
    values = view->dtype == DTYPE_F16 ? (float8)(from_f164(bits.lo), from_f164(bits.hi))
                                      : (float8)(from_bf164(bits.lo), from_bf164(bits.hi));
  }
  return view->dtype == DTYPE_BOOL ? select((float8)(0), (float8)(-INFINITY), values == 0) : values;
}

// What the modifiers add to eight scores of a head: with `is_run`, one query's for consecutive keys.
STEP void find_biases(float8* biases, const Rules* rules, const Columns* columns, int head,
                      const int8* queries, const int8* keys, bool is_run) {
  *biases = 0;
  if (has_bias(rules)) {
    const int8 distances = clamp(*keys - *queries - columns->band.position, -rules->reach, rules->reach);
    const long8 offsets = convert_long8(distances + rules->reach) * rules->bias.channel_stride;
    *biases = load_biases(&rules->bias, head * rules->bias.head_stride + offsets, false);
  }
  if (!is_masked(columns)) return;
  const Heads* mask = &rules->mask;
  const long8 offsets = heads_offset(*mask, columns->item, head, 0) +
                        divided(*queries, rules->mask_queries) * mask->token_stride +
                        divided(*keys, rules->mask_keys) * mask->channel_stride;
  const bool has_single_keys = rules->mask_keys.shift == 30;
  const float8 added = load_biases(mask, offsets, is_run && has_single_keys && mask->channel_stride == 1);
  *biases = select(*biases + added, (float8)(-INFINITY), fmin(*biases, added) == -INFINITY);
}

// The same for a row of the tile, from a column on. With a modifier the columns are consecutive tokens. What
// it gives for those outside the sequence means nothing.
INLINE float8 row_biases(const Rules* rules, const Columns* columns, bool is_key, int2 row, int column) {
  const int first = columns->band_begin + columns->first + column;
  const int last = columns->band_begin + columns->end - 1;
  const int8 tokens = clamp(first + EIGHT_STEPS, 0, last);
  const int8 queries = is_key ? tokens : (int8)(row.y);
  const int8 keys = is_key ? (int8)(row.y) : tokens;
  float8 biases;
  find_biases(&biases, rules, columns, is_key ? columns->head : row.x, &queries, &keys,
              !is_key && first >= 0 && first + 7 <= last);
  return biases;
}

// The distance bias is *plain* in a tile that nothing else modifies, if its entries are neighbours.
INLINE bool has_plain_bias(const Rules* rules, const Columns* columns) {
  return has_bias(rules) && !is_masked(columns) && rules->bias.channel_stride == 1;
}

// A head's plain bias for the distance 0.
INLINE const global char* bias_centre(const Rules* rules, int head) {
  const long offset = head * rules->bias.head_stride + rules->reach;
  return rules->bias.data + (offset << (rules->bias.dtype == DTYPE_F32 ? 2 : 1));
}

// So many biases are fetched together: a flat tile's shared ones, or a part of any other's stretch.
#define BIAS_RUN (TILE_ROWS <= 16 ? 8 : 32)

// The bits of a head's plain biases for a run of distances from `first` on. All loads are under way together.
INLINE void fetch_bias_run(float* run, const Rules* rules, int head, int first) {
  const global char* centre = bias_centre(rules, head);
  const int reach = rules->reach;
  if (rules->bias.dtype != DTYPE_F32) {
    UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) {
      run[step] = as_float((uint)ELEMENT(ushort, centre, clamp(first + step, -reach, reach)));
    }
  } else if (first >= -reach && first + BIAS_RUN - 1 <= reach) {
    const global float* entries = &ELEMENT(float, centre, first);
    UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) run[step] = entries[step];
  } else {
    UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) {
      run[step] = ELEMENT(float, centre, clamp(first + step, -reach, reach));
    }
  }
}

INLINE void widen_bias_run(float* run, const Rules* rules) {
  if (rules->bias.dtype == DTYPE_F16) {
    UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) run[step] = from_f16(as_uint(run[step]));
  } else if (rules->bias.dtype == DTYPE_BF16) {
    UNROLL_ON_GPUS for (int step = 0; step < BIAS_RUN; ++step) run[step] = from_bf16(as_uint(run[step]));
  }
}

// A *probe* is the upper 16 bits of the plain bias that one of the task's queries has for a key. It usually
// settles that the key is seen, and takes one load and no conversion, whatever the type.
INLINE ushort load_probe(const Sweep* sweep, const Rules* rules, const Columns* columns, int key) {
  const int ahead = max(key - columns->rows.y + 1, (int)columns->band.first_shift);
  const int distance = clamp(ahead - columns->band.position, -rules->reach, rules->reach);
  return ELEMENT(ushort, bias_centre(rules, columns->head * sweep->group),
                 rules->bias.dtype == DTYPE_F32 ? 2 * distance + 1 : distance);
}

// -inf has one of these two probes. Other numbers that have them only cost a search.
INLINE bool may_hide(uint probe) { return probe == 0xFF80 || probe == 0xFC00; }

// -inf hides a key whatever its score.
INLINE float biased(float score, float bias) { return bias == -INFINITY ? bias : score + bias; }

// Whether the modifiers show a key to any of the task's queries, in any head that shares it.
STEP bool is_seen(const Sweep* sweep, const Rules* rules, const Columns* columns, int key) {
  const bool by_query = has_bias(rules) || rules->mask.token_stride != 0;
  const bool by_head = (rules->bias.head_stride | rules->mask.head_stride) != 0;
  const int last = min(columns->rows.y - 1L, key - columns->band.first_shift);
  const int first = by_query ? max((long)columns->rows.x, key - columns->band.last_shift) : last;
  const int8 keys = key;
  NO_UNROLL for (int member = 0; member < (by_head ? sweep->group : 1); ++member) {
    NO_UNROLL for (int query = last; query >= first; query -= 8) {
      const int8 queries = max(query - EIGHT_STEPS, first);
      float8 biases;
      find_biases(&biases, rules, columns, columns->head * sweep->group + member, &queries, &keys, false);
      if (any(biases != -INFINITY)) return true;
    }
  }
  return false;
}

// Moves on to the first of the task's tiles that the mask does not hide wholly. False if there is none.
STEP bool seek_shown(Columns* columns, const Sweep* sweep, const Rules* rules, const Matrix* matrix,
                     int tile_columns) {
  if (!has_mask(rules) || columns->first >= columns->end) return columns->first < columns->end;
  columns->is_masked = false;
  if (min(columns->first + tile_columns, columns->end) <= columns->plain_end) return true;
  const int heads = rows_per_token(sweep);
  const Strip strip = strip_of(&rules->map, &rules->mask, sweep->kv_heads * sweep->group, columns->item,
                               columns->head * heads, heads, columns->rows);
  const int end = columns->band_begin + columns->end;
  const int step = matrix->splits * tile_columns;
  int begin = columns->band_begin + columns->first;
  while (begin < end) {
    const int shown = first_column_with(CELL_SHOWS, &rules->map.shape, strip, begin, end);
    // Tiles that no other task shares can start at any cell.
    if (matrix->splits == 1 || shown == end) begin = shown;
    if (shown - begin < tile_columns) break;
    begin += (shown - begin - tile_columns) / step * step + step;
  }
  columns->first = begin - columns->band_begin;
  if (begin >= end) return false;
  const int altered = first_column_with(CELL_ALTERS, &rules->map.shape, strip, begin, end);
  columns->plain_end = altered - columns->band_begin;
  columns->is_masked = altered < min(begin + tile_columns, end);
  return true;
}

INLINE bool keeps(KeptBits* bits, const Rules* rules, const Sweep* sweep, long item, int head, int query,
                  int key) {
  return keeps_weight(bits, &rules->dropout, item * sweep->kv_heads * sweep->group + head, query, key);
}
