#pragma once

#include "core/inline.h"
#include "cpu/isa.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Prefetches a line of a stream that comes from memory, into the cache that keeps most of them under way.
struct FarFetch {
  bool into_level_1 = false;

  static FarFetch best() { return {streams_best_into_level_1()}; }

  SEQKERN_HOST_INLINE void operator()(const void* address) const {
    if (into_level_1) {
      __builtin_prefetch(address, 0, 3);
    } else {
      __builtin_prefetch(address, 0, 2);
    }
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
