// A KeyStore's pages as CUDA kernels hold them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/attention/span.h"
#include "cuda/device.h"
#include "cuda/divisor.h"

namespace seqkern::cuda {

struct PageTable {
  struct Place {
    int page;  // Not yet checked.
    int token;
  };

  const int32_t* entries = nullptr;
  int64_t row_stride = 0;
  int64_t stride = 0;
  Divisor page_size;
  uint32_t pool_pages = 0;

  // After narrow_pages.
  static PageTable of(const KeyStore& store) {
    if (!store.is_paged()) return {};
    return {static_cast<const int32_t*>(store.pages.data), store.row_bytes / int64_t{sizeof(int32_t)},
            store.pages.stride, Divisor(store.page_size), static_cast<uint32_t>(store.pool_pages)};
  }

  SEQKERN_INLINE bool is_in_pool(int32_t entry) const { return static_cast<uint32_t>(entry) < pool_pages; }

  // A key that is not `wanted` may be any number. Nothing here waits for the entry.
  SEQKERN_INLINE Place place(int sequence, int key, bool wanted) const {
    return {wanted ? entries[sequence * row_stride + key / page_size * stride] : -1, key % page_size};
  }

#ifdef __CUDACC__
  __device__ __forceinline__ void prefetch(int sequence, int key) const {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(entries + sequence * row_stride + key / page_size * stride));
  }

  // Whether the pool has one of `parts` of the pages that a sequence needs. A whole warp calls it.
  __device__ __forceinline__ bool has_pages_of(const Span& sequence, int part = 0, int parts = 1) const {
    const int first_key = max(sequence.first_shift, 0);
    const int last = first_key < sequence.key_count ? (sequence.key_count - 1) / page_size : -1;
    bool has_all = true;
#pragma unroll 4
    for (int number = first_key / page_size + part * kWarpSize + threadIdx.x % kWarpSize; number <= last;
         number += parts * kWarpSize)
      has_all &= is_in_pool(entries[sequence.index * row_stride + number * stride]);
    return __all_sync(~0U, has_all);
  }
#endif
};

// The bytes of workspace that narrow_pages takes.
size_t narrow_pages_size(const AttentionInputs& inputs);

// Points `inputs` at a copy of a table that is on the host, or not of i32. It goes before send_small_inputs.
void narrow_pages(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
