// Which keys a query may see, for host and CUDA code alike.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/integers.h"
#include "core/views.h"

namespace seqkern {

// One batch item's band: query i sees the keys from i + first_shift to i + last_shift that are below
// key_count. So some query sees each key from first_shift up to key_count. Both shifts lie in [-Tq, Tk], so
// they fit any integer type that holds the lengths.
struct KeyPattern {
  int64_t first_shift;
  int64_t last_shift;
  int64_t key_count;
  bool valid;  // False for a length on a device that is out of range: the item's results must be NaN.
  int64_t first_position = 0;  // Of query 0 among the keys, within 2^61 either way.

  SEQKERN_INLINE Range keys_of(int64_t query) const { return keys_of_any({query, query + 1}); }

  SEQKERN_INLINE Range keys_of_any(Range queries) const {
    return {greater(queries.begin + first_shift, 0), lesser(queries.end + last_shift, key_count)};
  }

  // Tiles inside this range need no test per score.
  SEQKERN_INLINE Range keys_of_all(Range queries) const {
    return {greater(queries.end - 1 + first_shift, 0), lesser(queries.begin + 1 + last_shift, key_count)};
  }

  // The queries, of query_count, that see at least one of these keys.
  SEQKERN_INLINE Range queries_of_any(Range keys, int64_t query_count) const {
    const int64_t end = lesser(keys.end, key_count);
    if (end <= keys.begin) return {};
    return {greater(keys.begin - last_shift, 0), lesser(end - first_shift, query_count)};
  }
};

// Causal, window, offset and lengths, for the whole batch.
struct KeyVisibility {
  static constexpr int64_t kUnlimited = -1;
  static constexpr int64_t kFarthest = int64_t{1} << 61;

  int64_t left = kUnlimited;
  int64_t right = kUnlimited;  // Causal is 0.
  int64_t q_offset = 0;
  VectorView q_offsets;  // Added to q_offset where present.
  VectorView kv_lengths;

  SEQKERN_INLINE KeyPattern pattern(int64_t item, int64_t query_count, int64_t key_count) const {
    const int64_t length = kv_lengths ? kv_lengths.integer(item) : key_count;
    const bool valid = 0 <= length && length <= key_count;
    const int64_t offset = q_offset + (q_offsets && valid ? q_offsets.integer(item) : 0);
    const int64_t first = left == kUnlimited || offset < INT64_MIN + left ? INT64_MIN : offset - left;
    const int64_t last = right == kUnlimited || offset > INT64_MAX - right ? INT64_MAX : offset + right;
    const int64_t last_shift = clamped(last, -query_count, key_count);
    return {clamped(first, -query_count, key_count), last_shift,
            valid ? lesser(length, query_count + last_shift) : 0, valid,
            clamped(offset, -kFarthest, kFarthest)};
  }
};

}  // namespace seqkern
