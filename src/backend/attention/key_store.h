// Where a sequence's keys and values lie, for host and CUDA code alike: in order from its origin, or in
// pages. And what they stand for, if they have 8 bits.
#pragma once

#include <cstdint>

#include "backend/attention/sequence.h"

namespace seqkern {

// The batch and token coordinates of a key, in k and in v.
struct KeyPlace {
  int64_t origin;
  int64_t token;

  // False for a page outside the pool, which only a table on a device can name. The queries that see such a
  // key must be NaN, and nothing may be read there.
  SEQKERN_INLINE bool exists() const { return origin >= 0; }
};

// The factor of each 8-bit key or value. That of a key which no query sees may be anything.
struct RowScales {
  ConstHeadsView rows;  // f32, with the coordinates of k. Absent where `all` serves.
  float all = 1;

  SEQKERN_INLINE float at(const KeyPlace& place, int64_t head) const {
    return rows ? static_cast<const float*>(rows.data)[rows.offset(place.origin, head, place.token)] : all;
  }
};

// With pages, k_len is that of a full row of the table, and the batch of k and v is the pool. An entry that
// no query of its sequence needs may be anything.
struct KeyStore {
  VectorView pages;       // The first sequence's row of the table. Absent where keys lie in order.
  int64_t row_bytes = 0;  // From one sequence's row to the next.
  int64_t page_size = 0;
  int64_t pool_pages = 0;

  SEQKERN_INLINE bool is_paged() const { return static_cast<bool>(pages); }

  SEQKERN_INLINE VectorView pages_of(int64_t sequence) const {
    VectorView row = pages;
    row.data = static_cast<const char*>(row.data) + sequence * row_bytes;
    return row;
  }

  SEQKERN_INLINE KeyPlace place(int64_t sequence, int64_t k_origin, int64_t key) const {
    if (!is_paged()) return {k_origin, key};
    const int64_t page = pages_of(sequence).integer(key / page_size);
    return {page < pool_pages ? page : -1, key % page_size};
  }

  // Where the keys end that follow this one in memory.
  SEQKERN_INLINE int64_t end_of_run(int64_t key) const {
    return is_paged() ? (key / page_size + 1) * page_size : INT64_MAX;
  }
};

}  // namespace seqkern
