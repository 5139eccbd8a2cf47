// Attention's walks. A walk tells a main loop which rows its block keeps, which tiles of columns it visits,
// and where each of them lies in a tensor. Another pattern of keys, or another way to store them, is another
// walk.
//
// All walks have:
// - inputs, and the columns from begin to end, in tiles that are step apart.
// - row_count, validity(), rows(view, channels) and columns(view, column, channels).
// - split_count and split_slot(row): how many blocks share the rows' columns, and where its results go.
// - is_partial(column): whether the pattern hides any score of that tile.
// - visible(row, column) and hidden_columns(column): a range for each row, less bits that hold for all rows.
// - kept(rule, row, column): the dropout bits of the fragment in which the lane's first row is `row`.
// - kHasModifiers, and if so mask_offset(row) and mask_stride().
// - terms_index(query): where the terms are of a query, which is a row or a column.
#pragma once

#include <cstdint>

#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::mma {

// A KeyPattern in half the registers.
struct Band {
  int first_shift = 0;
  int last_shift = 0;
  int key_count = 0;
  bool valid = true;

  Band() = default;
  __device__ __forceinline__ explicit Band(const KeyPattern& pattern)
      : first_shift(pattern.first_shift),
        last_shift(pattern.last_shift),
        key_count(pattern.key_count),
        valid(pattern.valid) {}

  __device__ __forceinline__ KeyPattern pattern() const {
    return {first_shift, last_shift, key_count, valid};
  }
};

// Rows are queries, and columns keys.
template <class Shape>
struct KeyWalk {
  static constexpr bool kHasModifiers = true;

  const AttentionInputs& inputs;
  PackedQueries queries;
  int kv_head;
  Band band;
  int row_count;
  int begin;
  int end;
  int step = Shape::kColumns;
  int split_index = 0;
  int split_count = 1;
  int first_whole;
  int last_whole;

  __device__ __forceinline__ KeyWalk(const AttentionInputs& problem, const PackedQueries& tile,
                                     int of_kv_head, const KeyPattern& pattern)
      : inputs(problem), queries(tile), kv_head(of_kv_head), band(pattern), row_count(tile.count) {
    const Range any = pattern.keys_of_any(queries.queries());
    const Range all = pattern.keys_of_all(queries.queries());
    // Dropout draws for aligned groups of keys.
    begin = any.empty() ? 0 : static_cast<int>(any.begin) & ~7;
    end = any.empty() ? 0 : any.end;
    first_whole = all.begin;
    last_whole = all.end - Shape::kColumns;
  }

  __device__ __forceinline__ KeyWalk(const AttentionInputs& problem, const Work& work, const Job& job)
      : KeyWalk(problem, PackedQueries::of(job, work, problem.q_len, Shape::kRows), job.head,
                problem.pattern(job.item)) {}

  // Keeps every count-th tile. Splits that run side by side then read neighbouring memory, which is faster.
  __device__ __forceinline__ void split(int index, int count) {
    begin += index * Shape::kColumns;
    step = count * Shape::kColumns;
    split_index = index;
    split_count = count;
  }

  __device__ __forceinline__ int64_t split_slot(int row) const {
    return queries.index(inputs, row) * split_count + split_index;
  }

  __device__ __forceinline__ float validity() const { return cuda::validity(inputs, band.pattern()); }

  template <class View>
  __device__ __forceinline__ PackedRows<View> rows(const View& view, int64_t channels) const {
    return {queries, &view, static_cast<int>(channels)};
  }

  // Those of q or dq.
  template <class View>
  __device__ __forceinline__ PackedRows<View> q_rows(const View& view) const {
    return rows(view, inputs.head_dim);
  }

  __device__ __forceinline__ TokenRows<> columns(const ConstHeadsView& view, int column,
                                                 int64_t channels) const {
    return token_rows(view, queries.item, kv_head, column, end, channels,
                      key_gaps(inputs, queries.item, kv_head, band.first_shift));
  }

  __device__ __forceinline__ int64_t terms_index(int row) const { return queries.index(inputs, row); }

  __device__ __forceinline__ bool is_partial(int column) const {
    return column < first_whole || column > last_whole;
  }

  __device__ __forceinline__ Range visible(int row, int /*column*/) const {
    return band.pattern().keys_of(queries.query(row));
  }

  __device__ __forceinline__ uint64_t hidden_columns(int /*column*/) const { return 0; }

  __device__ __forceinline__ int64_t mask_offset(int row) const {
    row = min(row, row_count - 1);
    return inputs.mask.offset(queries.item, queries.head(row), queries.query(row));
  }

  __device__ __forceinline__ int64_t mask_stride() const { return inputs.mask.channel_stride; }

  __device__ __forceinline__ uint32_t kept(const DropoutRule& rule, int row, int column) const {
    const auto index = [&](int at) {
      return inputs.dropout_index(queries.item, queries.head(at), queries.query(at)) + column;
    };
    return kept_of_fragment(rule, index(row), index(row + 8));
  }
};

// A tile of queries, in a walk whose columns they are.
struct Step {
  int head;
  int query;
};

// Rows are consecutive keys. Columns are the queries of each head and item that uses them, in turn.
template <class Shape>
struct QueryWalk {
  static constexpr bool kHasModifiers = true;
  static constexpr int step = Shape::kColumns;
  static constexpr int split_count = 1;
  static constexpr bool adds_dk = false;
  static constexpr bool adds_dv = false;

  const AttentionInputs& inputs;
  int first_item;
  int end_item;
  int kv_head;
  int first_head;
  int end_head;
  int first_key;
  int row_count;

  int item = 0;
  int head = 0;
  Band band;
  int begin = 0;
  int end = 0;

  __device__ __forceinline__ QueryWalk(const AttentionInputs& problem, const Work& work, const Job& job)
      : inputs(problem),
        first_item(job.item),
        end_item(problem.kv_batch == 1 ? problem.batch : job.item + 1),
        kv_head(job.head),
        first_head(job.head * work.group.value()),
        end_head(first_head + work.group.value()),
        first_key(job.tile * Shape::kRows),
        row_count(problem.k_len - first_key) {}

  __device__ __forceinline__ void enter_item(int next) {
    item = next;
    band = Band(inputs.pattern(item));
    const Range any = band.pattern().queries_of_any({first_key, first_key + Shape::kRows}, inputs.q_len);
    begin = any.empty() ? 0 : round_down(any.begin, GradientSums::kStripRows);
    end = any.empty() ? 0 : any.end;
  }

  __device__ __forceinline__ void enter_head(int next) { head = next; }

  __device__ __forceinline__ int64_t split_slot(int /*row*/) const { return 0; }

  __device__ __forceinline__ float validity() const { return cuda::validity(inputs, band.pattern()); }

  // Keys beyond the item's length are not read, but their gradients are written.
  __device__ __forceinline__ TokenRows<> rows(const ConstHeadsView& view, int64_t channels) const {
    return token_rows(view, item, kv_head, first_key, band.key_count, channels,
                      key_gaps(inputs, item, kv_head, band.first_shift));
  }

  __device__ __forceinline__ TokenRows<HeadsView> rows(const HeadsView& view, int64_t channels) const {
    return token_rows(view, first_item, kv_head, first_key, inputs.k_len, channels);
  }

  __device__ __forceinline__ TokenRows<> columns(const ConstHeadsView& view, Step at,
                                                 int64_t channels) const {
    return token_rows(view, item, at.head, at.query, at.head < end_head ? end : 0, channels);
  }

  __device__ __forceinline__ TokenRows<> q_columns(Step at) const {
    return columns(inputs.q, at, inputs.head_dim);
  }

  __device__ __forceinline__ int64_t terms_index(Step at) const {
    return (item * inputs.q_heads + at.head) * inputs.q_len + at.query;
  }

  __device__ __forceinline__ bool is_partial(int column) const {
    return !band.pattern()
                .keys_of_all({column, column + Shape::kColumns})
                .contains({first_key, first_key + Shape::kRows});
  }

  __device__ __forceinline__ Range visible(int row, int /*column*/) const {
    return band.pattern().queries_of_any({first_key + row, first_key + row + 1}, end);
  }

  __device__ __forceinline__ uint64_t hidden_columns(int /*column*/) const { return 0; }

  __device__ __forceinline__ int64_t mask_offset(int row) const {
    return inputs.mask.offset(item, head, 0, min(first_key + row, band.key_count - 1));
  }

  __device__ __forceinline__ int64_t mask_stride() const { return inputs.mask.token_stride; }

  __device__ __forceinline__ uint32_t kept(const DropoutRule& rule, int row, int column) const {
    return kept_of_transposed_fragment(rule,
                                       inputs.dropout_index(item, head, column) + first_key + (row & ~15));
  }
};

}  // namespace seqkern::cuda::mma
