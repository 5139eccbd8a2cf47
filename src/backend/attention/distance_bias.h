// A bias that depends only on how far a key is from a query, for host and CUDA code alike.
#pragma once

#include <cstdint>

#include "backend/key_pattern.h"

namespace seqkern {

struct DistanceBias {
  ConstHeadsView table;  // Of the inputs' type, or f32. Its head is the query's, and its channel a column.
  int64_t reach = 0;     // There are 2 * reach + 1 columns.

  SEQKERN_INLINE explicit operator bool() const { return static_cast<bool>(table); }

  SEQKERN_INLINE int64_t columns() const { return 2 * reach + 1; }

  SEQKERN_INLINE int64_t column(const KeyPattern& band, int64_t query, int64_t key) const {
    return reach + clamped(key - query - band.first_position, -reach, reach);
  }
};

}  // namespace seqkern
