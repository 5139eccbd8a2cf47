// Where each sequence of a call lies, for host and CUDA code alike. A sequence is an item of a dense batch,
// or a stretch of a packed one. Kernels count its queries and keys from 0, and cannot tell which.
#pragma once

#include <cstdint>

#include "backend/key_pattern.h"

namespace seqkern {

struct Sequence : KeyPattern {
  int64_t index;
  // The batch coordinates of its rows, in the views that are like q and in those like k. A packed view has
  // its token stride for its batch stride, and these are then the starts.
  int64_t q_origin;
  int64_t k_origin;
  int64_t q_len;
  int64_t k_len;        // With the keys that kv_lengths hides.
  int64_t first_query;  // Among the queries of the whole call.
};

// The starts of sequences that lie end to end.
struct Packing {
  VectorView q_starts;
  VectorView kv_starts;      // Present with q_starts, unless the keys lie in pages.
  bool aligns_last = false;  // Each sequence's last query stands at its last valid key.
  // A back end may give the sequences of some lengths to one kernel and the rest to another. A kernel leaves
  // out those whose number of queries is not in this range.
  Range served = {0, INT64_MAX};

  SEQKERN_INLINE explicit operator bool() const { return static_cast<bool>(q_starts); }

  // The tokens before the first of `count` sequences and after the last count as two more, which see nothing.
  // So any kernel writes their zeros.
  static constexpr int64_t kMargins = 2;

  // Starts on a device have not been checked. Whatever they are, the sequence lies within the tensors; if it
  // had to be moved for that, it is not valid.
  SEQKERN_INLINE Sequence sequence(int64_t index, int64_t count, KeyVisibility visibility,
                                   int64_t all_queries, int64_t all_keys) const {
    bool is_in_order = true;
    const Range queries = stretch(q_starts, index, count, all_queries, is_in_order);
    const Range keys = kv_starts ? stretch(kv_starts, index, count, all_keys, is_in_order)
                                 : Range{0, index < count ? all_keys : 0};
    if (aligns_last) {
      visibility.q_offsets = visibility.kv_lengths;
      visibility.q_offset = (visibility.kv_lengths ? 0 : keys.size()) - queries.size();
    }
    const KeyPattern band = is_in_order && index < count
                                ? visibility.pattern(index, queries.size(), keys.size())
                                : KeyPattern{0, 0, 0, is_in_order};
    return {band, index, queries.begin, keys.begin, queries.size(), keys.size(), queries.begin};
  }

  SEQKERN_INLINE static Range stretch(const VectorView& starts, int64_t index, int64_t count, int64_t tokens,
                                      bool& is_in_order) {
    const Range given = index < count    ? Range{starts.integer(index), starts.integer(index + 1)}
                        : index == count ? Range{starts.integer(count), tokens}
                                         : Range{0, starts.integer(0)};
    is_in_order = is_in_order && 0 <= given.begin && given.begin <= given.end && given.end <= tokens;
    const int64_t begin = clamped(given.begin, 0, tokens);
    return {begin, clamped(given.end, begin, tokens)};
  }
};

}  // namespace seqkern
