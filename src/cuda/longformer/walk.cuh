// The one walk of all of Longformer's passes. attention/mma/walks.cuh says what a walk is.
#pragma once

#include "cuda/attention/mma/walks.cuh"
#include "cuda/longformer/passes.h"

namespace seqkern::cuda::longformer {

// Consecutive tokens of one head, or consecutive entries of a list of them.
template <class View>
struct ListedRows {
  const View* view;
  int64_t head_offset;
  const int* list;
  int first;
  int count;
  int channels;
  Gaps gaps;

  __device__ __forceinline__ bool may_have_gaps() const { return gaps.bits != nullptr; }
  __device__ __forceinline__ bool has(int row) const { return gaps.spare(first + row, row < count); }

  __device__ __forceinline__ int64_t offset(int row) const {
    return head_offset + (list && row < count ? list[first + row] : first + row) * view->token_stride;
  }
};

// Columns below `first_global` are tokens. From there on they count the global tokens.
template <class Shape>
struct TokenWalk {
  static constexpr bool kHasModifiers = false;
  static constexpr bool kRowsAreKeys = Shape::kPass == mma::Pass::kKeyGradient;
  static constexpr int kWarpRows = 16 * Shape::kM;

  const AttentionInputs& inputs;
  const TokenPass& pass;
  int first_item;
  int end_item;
  int first_head;
  int end_head;
  bool adds_dk;
  bool adds_dv;

  int first_row;
  int row_count;
  uint32_t hidden_rows = 0;  // Of this warp.
  int begin = 0;
  int first_global = 0;
  int end;
  int step;
  int split_index;
  int split_count;
  unsigned first_slot;

  __device__ __forceinline__ TokenWalk(const AttentionInputs& problem, const TokenPass& of_pass,
                                       const Work& job, int tile, int splits)
      : inputs(problem),
        pass(of_pass),
        first_item(job.item),
        end_item(job.item + 1),
        first_head(job.head),
        end_head(job.head + 1),
        adds_dk(pass.adds_dk),
        adds_dv(pass.adds_dv),
        first_row(tile * Shape::kRows),
        step(splits * Shape::kColumns),
        split_index(job.tile % splits),
        split_count(splits),
        first_slot((job.item * static_cast<int>(problem.q_heads) + job.head) * job.tiles *
                   unsigned{Shape::kRows}) {
    const int length = pass.index.length;
    const int globals = pass.index.global_count(first_item);
    row_count = min((pass.gathers_rows ? globals : length) - first_row, Shape::kRows);
    if (!pass.gathers_rows)
      hidden_rows = hidden_bits<kWarpRows>(first_row + threadIdx.x / kWarpSize * kWarpRows);
    if (pass.visits_tokens) {
      begin = max(first_row - pass.reach, 0) & ~(kWarpSize - 1);
      first_global =
          begin + round_up(min(first_row + Shape::kRows + pass.reach, length) - begin, Shape::kColumns);
    }
    end = first_global + (pass.visits_globals ? globals : 0);
    begin += split_index * Shape::kColumns;
  }

  __device__ __forceinline__ void enter_item(int /*item*/) {}
  __device__ __forceinline__ void enter_head(int /*head*/) {}

  template <class Place>
  __device__ __forceinline__ Place skip_hidden(Place place) const {
    return place;
  }

  __device__ __forceinline__ float sink(int /*row*/) const { return -INFINITY; }

  __device__ __forceinline__ int64_t split_slot(int row) const {
    return first_slot + (first_row + row) * split_count + split_index;
  }

  __device__ __forceinline__ float validity() const {
    return cuda::validity(inputs, pass.index.is_valid(first_item));
  }

  template <class View>
  __device__ __forceinline__ ListedRows<View> rows(const View& view, int64_t channels,
                                                   bool is_compact = false) const {
    return listed(view, pass.gathers_rows, is_compact, first_row, row_count, channels);
  }

  template <class View>
  __device__ __forceinline__ ListedRows<View> q_rows(const View& view) const {
    return rows(view, inputs.head_dim, pass.compact_q);
  }

  __device__ __forceinline__ ListedRows<ConstHeadsView> columns(const ConstHeadsView& view, int column,
                                                                int64_t channels,
                                                                bool is_compact = false) const {
    const bool gathers = column >= first_global;
    return listed(view, gathers, is_compact, gathers ? column - first_global : column,
                  (gathers ? end : pass.index.length) - column, channels);
  }

  __device__ __forceinline__ ListedRows<ConstHeadsView> columns(const ConstHeadsView& view, mma::Step at,
                                                                int64_t channels,
                                                                bool is_compact = false) const {
    return columns(view, at.head < end_head ? at.query : end, channels, is_compact);
  }

  __device__ __forceinline__ ListedRows<ConstHeadsView> q_columns(mma::Step at) const {
    return columns(inputs.q, at, inputs.head_dim, pass.compact_q);
  }

  __device__ __forceinline__ int64_t terms_index(int row) const { return first_term() + row_token(row); }

  __device__ __forceinline__ int64_t terms_index(mma::Step at) const {
    return first_term() + column_token(at.query);
  }

  __device__ __forceinline__ bool is_partial(int column) const {
    if (hidden_rows != 0) return true;
    if (column >= first_global) return column + Shape::kColumns > end;
    return column < first_row + Shape::kRows - 1 - pass.reach ||
           column + Shape::kColumns - 1 > first_row + pass.reach || hidden_columns(column) != 0;
  }

  __device__ __forceinline__ Range visible(int row, int column) const {
    if (hidden_rows >> row % kWarpRows & 1) return {};
    if (column >= first_global) return {first_global, end};
    return {first_row + row - pass.reach, first_row + row + pass.reach + 1};
  }

  __device__ __forceinline__ uint64_t hidden_columns(int column) const {
    return column >= first_global ? 0 : hidden_bits<Shape::kColumns>(column);
  }

  __device__ __forceinline__ uint32_t kept(const WeightDropout& rule, int row, int column) const {
    const auto index = [&](int query) { return inputs.dropout_index(first_item, first_head, query); };
    if (!kRowsAreKeys && column < first_global) {
      return kept_of_strip<Shape::kColumns>(
          rule, [&](int own) { return index(row_token(row + 8 * own)) + column; });
    }
    if (kRowsAreKeys && !pass.gathers_rows) {
      return kept_of_transposed_strip<Shape::kColumns>(
          rule, [&](int own) { return index(column_token(column + own)) + first_row + (row & ~15); });
    }
    // Gathered keys have no neighbours to share a draw with.
    uint32_t bits = 0;
#pragma unroll 1
    for (int bit = 0; bit < Shape::kColumns / 2; ++bit) {
      const int of_row = row_token(row + bit / 2 % 2 * 8);
      const int of_column = column_token(column + bit / 4 * 8 + threadIdx.x % 4 * 2 + bit % 2);
      bits |= kept_of_one(rule, index(kRowsAreKeys ? of_column : of_row), kRowsAreKeys ? of_row : of_column)
              << bit;
    }
    return bits;
  }

 private:
  __device__ __forceinline__ int64_t first_term() const {
    return (first_item * inputs.q_heads + first_head) * pass.index.length;
  }

  template <class View>
  __device__ __forceinline__ ListedRows<View> listed(const View& view, bool gathers, bool is_compact,
                                                     int first, int count, int64_t channels) const {
    return {&view,
            view.offset(first_item, first_head, 0),
            gathers && !is_compact ? pass.index.positions(first_item) : nullptr,
            first,
            count,
            static_cast<int>(channels),
            {0, gathers ? nullptr : hidden_tokens()}};
  }

  __device__ __forceinline__ const uint32_t* hidden_tokens() const {
    return pass.is_ordinary ? pass.index.special(first_item) : pass.index.padding(first_item);
  }

  __device__ __forceinline__ int row_token(int row) const {
    return pass.gathers_rows && row < row_count ? pass.index.positions(first_item)[first_row + row]
                                                : first_row + row;
  }

  __device__ __forceinline__ int column_token(int column) const {
    return column >= first_global && column < end ? pass.index.positions(first_item)[column - first_global]
                                                  : column;
  }

  // Of kCount tokens, which start at a multiple of 32 or lie within one word.
  template <int kCount>
  __device__ __forceinline__ uint64_t hidden_bits(int first) const {
    const uint32_t* words = hidden_tokens() + first / 32;
    if constexpr (kCount == 64) {
      return words[0] | uint64_t{words[1]} << 32;
    } else {
      return words[0] >> first % 32 & (uint64_t{1} << kCount) - 1;
    }
  }
};

}  // namespace seqkern::cuda::longformer
