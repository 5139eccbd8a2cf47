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
__device__ __forceinline__ TokenRows<View> token_rows(const View& view, int origin, int head, int first,
                                                      int end, int64_t channels, Gaps gaps = {}) {
  return {&view, view.offset(origin, head, first), end - first, static_cast<int>(channels), first, gaps};
}

// The same in pages. One outside the pool is read as the first: its keys are gaps, or its sequence is NaN.
struct PagedRows : TokenRows<> {
  const PageTable* table;
  int sequence;

  __device__ __forceinline__ int64_t offset(int row) const {
    const auto [page, token] = table->place(sequence, first + row, row < count);
    return first_offset + view->offset(table->is_in_pool(page) ? page : 0, 0, token);
  }
};

// The queries of all heads that share their keys, with the head varying fastest. Grouped like this, a few
// queries still fill a tile, and the keys are read once for the whole group.
struct GroupedQueries {
  int origin;
  int first_head;
  Divisor group;
  int first;
  int count;

  __device__ __forceinline__ static GroupedQueries of(const Work& work, const Span& sequence, Divisor group,
                                                      int tile_rows) {
    const int first = work.tile_from_end() * tile_rows;
    return {sequence.q_origin, work.head * group.value(), group, first,
            min(group.value() * sequence.q_len - first, tile_rows)};
  }

  // Where the first split of the first row goes. A row's splits are consecutive, and so are the rows.
  __device__ __forceinline__ uint32_t first_slot(const Work& work, const Span& sequence,
                                                 const AttentionInputs& inputs) const {
    return work.first_slot * static_cast<uint32_t>(inputs.q_heads) +
           (first_head * sequence.q_len + first) * work.splits;
  }

  __device__ __forceinline__ int head(int row) const { return first_head + (first + row) % group; }
  __device__ __forceinline__ int query(int row) const { return (first + row) / group; }
  __device__ __forceinline__ Range queries() const { return {query(0), query(count - 1) + 1}; }
};

template <class View = ConstHeadsView>
struct GroupedRows : GroupedQueries {
  const View* view;
  int channels;

  __device__ __forceinline__ int64_t offset(int row) const {
    return view->offset(origin, head(row), query(row));
  }
  __device__ __forceinline__ bool has(int row) const { return row < count; }
};

}  // namespace seqkern::cuda::mma
