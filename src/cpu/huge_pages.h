#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace seqkern::cpu {

// Large memory is mapped anew for each allocation, and its first writes take longer than most kernels do.
// Huge pages spare nearly all of those faults. The advice may be refused.
inline void ask_for_huge_pages(void* start, size_t bytes) {
  constexpr size_t kAlwaysMapped = size_t{32} << 20;
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < kAlwaysMapped) return;
  std::align(kHugePage, kHugePage, start, bytes);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace seqkern::cpu
