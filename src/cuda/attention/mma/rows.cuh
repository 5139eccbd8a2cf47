// Which rows of a tensor a tile holds.
#pragma once

#include <cstdint>

#include "cuda/attention/key_gaps.h"
#include "cuda/attention/mma/shape.cuh"

namespace seqkern::cuda::mma {

// Consecutive tokens of one head.
template <class View = ConstHeadsView>
struct TokenRows {
  const View* view;
  int64_t first_offset;
  int count;
  int channels;
  int first;
  Gaps gaps;

  __device__ __forceinline__ int64_t offset(int row) const { return first_offset + row * view->token_stride; }
  __device__ __forceinline__ bool may_have_gaps() const {
    return gaps.bits || static_cast<uint32_t>(first) < gaps.first_present;
  }
  __device__ __forceinline__ bool has(int row) const { return gaps.spare(first + row, row < count); }
};

template <class View>
__device__ __forceinline__ TokenRows<View> token_rows(const View& view, int item, int head, int first,
                                                      int end, int64_t channels, Gaps gaps = {}) {
  return {&view, view.offset(item, head, first), end - first, static_cast<int>(channels), first, gaps};
}

// The queries of all heads that share their keys, with the head varying fastest. Packed like this, a few
// queries still fill a tile, and the keys are read once for the whole group.
struct PackedQueries {
  int item;
  int first_head;
  Divisor group;
  int first;
  int count;

  // The last tiles go first, since under a causal mask they are the longest.
  __device__ __forceinline__ static PackedQueries of(const Job& job, const Work& work, int q_len,
                                                     int tile_rows) {
    const int group = work.group.value();
    const int first = (work.tiles.value() - 1 - job.tile) * tile_rows;
    return {job.item, job.head * group, work.group, first, min(group * q_len - first, tile_rows)};
  }

  __device__ __forceinline__ int head(int row) const { return first_head + (first + row) % group; }
  __device__ __forceinline__ int query(int row) const { return (first + row) / group; }
  __device__ __forceinline__ Range queries() const { return {query(0), query(count - 1) + 1}; }

  // The row's index in a dense (B, Hq, Tq) array.
  __device__ __forceinline__ int64_t index(const AttentionInputs& inputs, int row) const {
    return (item * inputs.q_heads + head(row)) * inputs.q_len + query(row);
  }
};

template <class View = ConstHeadsView>
struct PackedRows : PackedQueries {
  const View* view;
  int channels;

  __device__ __forceinline__ int64_t offset(int row) const {
    return view->offset(item, head(row), query(row));
  }
  __device__ __forceinline__ bool has(int row) const { return row < count; }
};

}  // namespace seqkern::cuda::mma
