// A thread's two rows in a tile of decoding. The queries of all heads that share their keys are the rows of
// such tiles, with the head varying fastest.
#pragma once

#include "cuda/attention/exact_out.cuh"
#include "cuda/attention/hopper/narrow/slots.cuh"
#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/row_end.cuh"

namespace seqkern::cuda::hopper::narrow {

struct DecodedRows {
  const mma::ForwardParameters& parameters;
  const mma::Job& job;
  const Span& sequence;
  mma::GroupedQueries queries;
  int shift;  // Keys count from here.
  KeyPattern pattern;
  int first_whole;  // The tiles that all rows see start between these keys.
  int last_whole;

  __device__ __forceinline__ DecodedRows(const mma::ForwardParameters& of_call, const mma::Job& of_job,
                                         const Span& of_sequence, int first_key = 0)
      : parameters(of_call),
        job(of_job),
        sequence(of_sequence),
        queries(mma::GroupedQueries::of(job, sequence, parameters.blocks.group, kTileRows)),
        shift(first_key),
        pattern{sequence.first_shift + shift, sequence.last_shift + shift, sequence.key_count + shift},
        first_whole(pattern.keys_of_all(queries.queries()).begin),
        last_whole(pattern.keys_of_all(queries.queries()).end - kTileRows) {}

  // The splits take turns at the tiles.
  __device__ __forceinline__ Share share(int item) const {
    const Range any = pattern.keys_of_any(queries.queries()).intersect({shift, INT32_MAX});
    return {item, job.head, static_cast<int>(any.begin) + job.split * kTileRows,
            any.empty() ? 0 : static_cast<int>(any.end), job.splits * kTileRows};
  }

  __device__ __forceinline__ int64_t q_offset(int tile_row) const {
    return parameters.problem.q.offset(queries.origin, queries.head(tile_row), queries.query(tile_row));
  }

  // The loads of a single tile's splits meet every page that the sequence needs. Other tiles must look at the
  // table themselves. A whole warp calls it.
  __device__ __forceinline__ bool may_have_pages() const {
    return !parameters.pages.entries || job.tiles == 1 ||
           parameters.pages.has_pages_of(sequence, job.split, job.splits);
  }

  template <class T>
  __device__ __forceinline__ void bound(Values& products) const {
    if (parameters.score_rule.cap == 0) return;
#pragma unroll
    for (float& product : products) product = bounded<T>(parameters.score_rule, product);
  }

  // What the band hides of the tile from this key on.
  __device__ __forceinline__ void hide(Values& scores, int key) const {
    if (key >= first_whole && key <= last_whole) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Range visible = pattern.keys_of(queries.query(tile_row(row)));
      const int begin = static_cast<int>(visible.begin) - key - first_column();
      const int end = static_cast<int>(visible.end) - key - first_column();
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (row_of(i) == row && (column_of(i) < begin || column_of(i) >= end)) scores[i] = -INFINITY;
      }
    }
  }

  // Writes a row's channels from `first_channel` on: to out, or to its slot if the keys are split.
  template <class T, int kCount>
  __device__ __forceinline__ void write(const float (&sums)[kCount], int row, mma::SplitResults::Row totals,
                                        int first_channel = 0) const {
    const auto& [problem, score_rule, blocks, slots, pages] = parameters;
    if (tile_row(row) >= queries.count) return;
    const int channel = first_channel + first_column();
    if (job.splits > 1) {
      const int64_t slot =
          queries.first_slot(job, sequence, problem) + tile_row(row) * job.splits + job.split;
      write_slot(sums, row, 1, slots, slot, first_channel);
      if (channel == 0) slots.rows[slot] = totals;
      return;
    }

    const int head = queries.head(tile_row(row));
    const int query = queries.query(tile_row(row));
    const auto end = RowEnd::of(totals.maximum, totals.sum, totals.rounded_sum, score_rule,
                                sink_of(problem, sequence.index, head));
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) {
        if (first_channel + column_of(i) < static_cast<int>(problem.value_dim))
          visit(column_of(i), float2{sums[i], sums[i + 1]});
      }
    };
    if (problem.out.dtype == problem.dtype) {
      T* out = static_cast<T*>(problem.out.data) + problem.out.offset(queries.origin, head, query) + channel;
      for_each_pair([&](int column, float2 pair) {
        *reinterpret_cast<uint32_t*>(out + column) = pack<T>(pair.x * end.factor, pair.y * end.factor);
      });
    }
    if (problem.wants_exact_out()) {
      const HeadsView& view = exact_view(problem);
      const int64_t start = view.offset(queries.origin, head, query) + channel;
      for_each_pair([&](int column, float2 pair) {
        store_exact_pair<T>(view, start + column, pair * end.exact_factor, pair * end.factor);
      });
    }
    if (problem.lse && channel == 0)
      *static_cast<float*>(problem.lse.at(queries.origin, head, query)) = end.lse;
  }
};

}  // namespace seqkern::cuda::hopper::narrow
