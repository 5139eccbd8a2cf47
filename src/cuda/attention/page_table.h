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
    int page;  // Negative where there is nothing to read.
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

  SEQKERN_INLINE int page(int sequence, int number) const {
    const int32_t entry = entries[sequence * row_stride + number * stride];
    return static_cast<uint32_t>(entry) < pool_pages ? entry : -1;
  }

  // A key that is not `wanted` may be any number.
  SEQKERN_INLINE Place place(int sequence, int key, bool wanted) const {
    return {wanted ? page(sequence, key / page_size) : -1, key % page_size};
  }

#ifdef __CUDACC__
  // Whether the pool has one of `parts` of the pages that a sequence needs. A whole warp calls it.
  __device__ __forceinline__ bool has_pages_of(const Span& sequence, int part = 0, int parts = 1) const {
    const int first_key = max(sequence.first_shift, 0);
    const int last = first_key < sequence.key_count ? (sequence.key_count - 1) / page_size : -1;
    bool has_all = true;
#pragma unroll 4
    for (int number = first_key / page_size + part * kWarpSize + threadIdx.x % kWarpSize; number <= last;
         number += parts * kWarpSize)
      has_all &= page(sequence.index, number) >= 0;
    return __all_sync(~0U, has_all);
  }
#endif
};

// The bytes of workspace that narrow_pages takes.
size_t narrow_pages_size(const AttentionInputs& inputs);

// Points `inputs` at a copy of a table that is on the host, or not of i32. It goes before send_small_inputs.
void narrow_pages(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
