// One work-item's share of a tile (gpu/softmax/tiling.h): which vectors it takes, and where they lie.
#include "softmax/plan.cl"

typedef struct {
  const global Geometry* geometry;  // Null if it is simple.
  int row_lane, axis_lane, part;
  long tile, row;
  uint outer, inner;  // The row's two indices in a simple geometry.
  long first;         // The position of its first vector, which may lie before the row.
  int early;          // So many of its elements do.
  int span, step_bits;
  int stored_end, live_end;  // In positions from `first`. Padding is stored, but not live.
  int steps;
  int whole_end;  // The steps before it hold only live elements, but for an early first one.
  bool has_advance;
} Share;

// Of `number` among the dimensions [first, end), whose strides are `pitch` apart from `strides` on.
OUT_OF_LINE long offset_of(ulong number, const global Geometry* geometry, int first, int end,
                           const global long* strides, int pitch) {
  long offset = 0;
  NO_UNROLL for (int d = end - 1; d > first; --d) {
    offset += number % geometry->dimensions[d].size * strides[d * pitch];
    number /= geometry->dimensions[d].size;
  }
  return offset + number * strides[first * pitch];
}

OUT_OF_LINE bool is_padding(const global Geometry* geometry, ulong row) {
  NO_UNROLL for (int limit = 0; limit < geometry->limit_count; ++limit) {
    long coordinate = 0;
    ulong rest = row;
    NO_UNROLL for (int d = geometry->row_rank - 1; d >= 0; --d) {
      const global Dimension* dimension = &geometry->dimensions[d];
      if (dimension->limit == limit) coordinate += rest % dimension->size * dimension->logical_step;
      rest /= dimension->size;
    }
    if (coordinate >= geometry->limits[limit]) return true;
  }
  return false;
}

INLINE long position(const Share* share, int step) { return share->first + (step << share->step_bits); }

INLINE long locate(const Share* share, int tensor, long position) {
  const global Geometry* geometry = share->geometry;
  const global long* strides = &geometry->dimensions[0].stride[tensor];
  const int pitch = sizeof(Dimension) / sizeof(long);
  return offset_of(share->row, geometry, 0, geometry->row_rank, strides, pitch) +
         offset_of(position, geometry, geometry->row_rank, geometry->rank, strides, pitch);
}

INLINE long start_of(const Share* share, int tensor, Strides strides) {
  if (GENERAL && share->geometry) return locate(share, tensor, share->first);
  return share->outer * strides.outer + share->inner * strides.inner + share->first * strides.axis;
}

INLINE Share make_share(const Plan* plan, const global Table* table, const global char* result) {
  Share share;
  share.geometry = GENERAL && !plan->is_simple ? &table->geometry : 0;
  const int item = get_local_id(0);
  const bool rows_first = ACROSS || plan->rows_first;
  share.row_lane = rows_first ? item & ((1 << plan->row_lane_bits) - 1) : item >> plan->axis_lane_bits;
  share.axis_lane = rows_first ? item >> plan->row_lane_bits : item & ((1 << plan->axis_lane_bits) - 1);
  // A second pass starts with what the first has left in the cache.
  const uint group = plan->phase == PHASE_FINISH ? get_num_groups(0) - 1 - get_group_id(0) : get_group_id(0);
  share.tile = plan->parts == 1 ? group : group / plan->parts;
  share.part = group - share.tile * plan->parts;
  share.row = ((share.tile << plan->row_lane_bits) + share.row_lane) * (ACROSS ? 4 : 1);
  share.outer = plan->inner_size == 1 ? (uint)share.row : (uint)share.row / plan->inner_size;
  share.inner = (uint)share.row - share.outer * plan->inner_size;
  share.span = ACROSS ? 1 : GENERAL && !WHOLE ? 1 << plan->span_bits : 4;
  share.step_bits = plan->span_bits + plan->axis_lane_bits;
  share.has_advance = !GENERAL || WHOLE || plan->has_advance;

  share.first = 0;
  if (!WHOLE && plan->most_early) {
    const int size_bits = 31 - clz(SIZE_OF(KNOWN(plan->result_type)));
    share.first =
        -((((size_t)result >> size_bits) % 4 + start_of(&share, RESULT, plan->result)) & plan->most_early);
  }
  share.first += (long)share.part * plan->part_length + share.axis_lane * share.span;
  share.early = WHOLE ? 0 : clamp(-share.first, 0L, 4L);
  const long reach = share.row < plan->rows ? plan->part_length : 0;
  share.stored_end = clamp(plan->padded_length - share.first, 0L, reach);
  share.live_end = share.stored_end;
  if (GENERAL && !WHOLE && share.geometry) {
    share.live_end = is_padding(share.geometry, share.row) ? 0 : clamp(plan->length - share.first, 0L, reach);
  }
  share.steps = ((share.stored_end - 1) >> share.step_bits) + 1;
  share.whole_end = WHOLE             ? share.steps
                    : share.span == 4 ? ((share.live_end - share.span) >> share.step_bits) + 1
                                      : 0;
  return share;
}

INLINE int elements_before(const Share* share, int end, int step) {
  const int count = clamp(end - (step << share->step_bits), 0, share->span);
  return WHOLE ? (count ? ALL : 0) : ((1 << count) - 1) & ALL << (step == 0 ? share->early : 0);
}

INLINE int stored(const Share* share, int step) { return elements_before(share, share->stored_end, step); }
INLINE int live(const Share* share, int step) { return elements_before(share, share->live_end, step); }

// A work-item's way through one tensor.
typedef struct {
  global char* data;
  int tensor, dtype;
  long start, element, advance;
  int packed_end;  // As Share::whole_end, or 0 unless those vectors are aligned and in one piece.
} Cursor;

INLINE Cursor make_cursor(const Share* share, int tensor, Strides strides, global char* data, int dtype) {
  Cursor cursor = {data, tensor, dtype, start_of(share, tensor, strides), strides.element, strides.advance};
  const bool packed =
      (WHOLE && tensor <= RESULT) || (share->has_advance && strides.element == 1 &&
                                      strides.advance % 4 == 0 && is_vector(data, cursor.start, dtype));
  cursor.packed_end = packed ? share->whole_end : 0;
  return cursor;
}

INLINE long offset_at(const Share* share, const Cursor* cursor, int step) {
  return share->has_advance ? cursor->start + step * cursor->advance
                            : locate(share, cursor->tensor, position(share, step));
}

INLINE bool is_packed(const Share* share, const Cursor* cursor, int step) {
  return step < cursor->packed_end && (step > 0 || share->early == 0);
}

INLINE Loaded read_packed(const Cursor* cursor, int step) {
  return load_unconverted(cursor->data, cursor->start + step * cursor->advance, cursor->dtype);
}

// Elements that are not live read as 0.
INLINE Loaded read(const Share* share, const Cursor* cursor, int step) {
  if (is_packed(share, cursor, step)) return read_packed(cursor, step);
  if (WHOLE || step >= share->steps) return 0;
  return gather_unconverted(cursor->data, cursor->dtype, offset_at(share, cursor, step), cursor->element,
                            live(share, step));
}

// Padding becomes 0.
INLINE void write(real4 values, const Share* share, const Cursor* cursor, int step) {
  if (is_packed(share, cursor, step)) {
    store_vector(values, cursor->data, cursor->start + step * cursor->advance, cursor->dtype);
  } else if (!WHOLE || cursor->tensor == MASK) {
    scatter(only(live(share, step), values, 0), cursor->data, cursor->dtype, offset_at(share, cursor, step),
            cursor->element, stored(share, step));
  }
}

// The elements of a vector that dropout keeps, for a p in (0, 1]. `indices` walks the logical indices.
INLINE int kept_elements(const Share* share, const Cursor* indices, DropoutNumbers dropout, int step) {
  // This is floor(p * (2^32 - 1)), which needs no double.
  const uint threshold = (ulong)ceil(dropout.p * 0x1p32F) - 1;
  const ulong first = offset_at(share, indices, step);
  int kept = 0;
  NO_UNROLL for (int i = 0; i < 4;) {
    const ulong index = first + i * indices->element;
    const int word = index % 4;
    const int4 bits = (dropout_block(dropout, index - word, 10) > threshold) & (int4)(1, 2, 4, 8);
    kept |= ((bits.x | bits.y | bits.z | bits.w) >> word & (indices->element == 1 ? ALL : 1)) << i;
    i += indices->element == 1 ? 4 - word : 1;
  }
  return kept;
}
