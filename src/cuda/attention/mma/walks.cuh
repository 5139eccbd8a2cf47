// Attention's walks. A walk tells a main loop which rows its block keeps, which tiles of columns it visits,
// and where each of them lies in a tensor. Each pattern of keys, or way to store them, is a walk.
//
// All walks have:
// - inputs, and the columns from begin to end, in tiles that are step apart.
// - row_count, validity(), rows(view, channels) and columns(view, column, channels).
// - split_count and split_slot(row): how many blocks share the rows' columns, and where its results go.
// - is_partial(column): whether the pattern hides any score of that tile.
// - visible(row, column) and hidden_columns(column): a range for each row, less bits that hold for all rows.
// - skip_hidden(column): the first tile from that one on which the mask does not hide, or the end. Whole
//   warps call it: for the first tile, and at the start of each step for the next.
// - kept(rule, row, column): the dropout bits of the strip in which the lane's first row is `row`.
// - sink(row), where rows are queries.
// - kHasModifiers, and if so needs_mask(), mask_offset(row), mask_column(column), mask_stride(),
//   bias_line(row, column) and kBiasStep.
// - terms_index(query): where the terms are of a query, which is a row or a column.
#pragma once

#include <cstdint>

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/kept_weights.cuh"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/row_end.cuh"
#include "cuda/attention/tile_scan.cuh"

namespace seqkern::cuda::mma {

template <class Shape>
__device__ __forceinline__ Gaps gaps_of(const AttentionInputs& inputs, const Span& sequence, int kv_head) {
  const Gaps gaps = key_gaps(inputs, sequence, kv_head);
  return Shape::kIsLean ? Gaps{gaps.first_present} : gaps;
}

// Rows are queries, and columns keys.
template <class Shape>
struct KeyWalk {
  static constexpr bool kHasModifiers = true;
  static constexpr int kBiasStep = 1;

  const AttentionInputs& inputs;
  const Blocks& blocks;
  GroupedQueries queries;
  int kv_head;
  Span sequence;
  int position;
  int row_count;
  int begin;
  int end;
  int step = Shape::kColumns;
  uint32_t first_slot = 0;
  int split_count = 1;
  int first_whole;
  int last_whole;
  mutable TileScan scan;
  mutable bool is_whole = false;  // In the mask, the tile of the present step.

  __device__ __forceinline__ KeyWalk(const AttentionInputs& problem, const Blocks& grid,
                                     const GroupedQueries& tile, int of_kv_head, const Span& of_sequence)
      : inputs(problem),
        blocks(grid),
        queries(tile),
        kv_head(of_kv_head),
        sequence(of_sequence),
        position(Shape::kIsLean ? 0 : first_position(problem, of_sequence)),
        row_count(tile.count) {
    const KeyPattern pattern = sequence.pattern();
    const Range any = pattern.keys_of_any(queries.queries());
    const Range all = pattern.keys_of_all(queries.queries());
    const int alignment = inputs.mask          ? MaskTiles::kSize
                          : inputs.has_dropout ? WeightDropout::kKeysPerBlock
                                               : 8;
    begin = any.empty() ? 0 : static_cast<int>(any.begin) & -alignment;
    end = any.empty() ? 0 : any.end;
    first_whole = all.begin;
    last_whole = all.end - Shape::kColumns;
  }

  __device__ __forceinline__ static KeyWalk of(const AttentionInputs& inputs, const Blocks& blocks,
                                               const Work& work) {
    const Span sequence = blocks.schedule.sequence(work.item, inputs);
    return {inputs, blocks, GroupedQueries::of(work, sequence, blocks.group, Shape::kRows), work.head,
            sequence};
  }

  // Takes turns with the other splits. Side by side they then read neighbouring memory, which is faster.
  __device__ __forceinline__ void split(const Work& work) {
    begin += work.split * Shape::kColumns;
    step = work.splits * Shape::kColumns;
    first_slot = queries.first_slot(work, sequence, inputs) + work.split;
    split_count = work.splits;
  }

  __device__ __forceinline__ int64_t split_slot(int row) const { return first_slot + row * split_count; }

  __device__ __forceinline__ float validity() const { return cuda::validity(inputs, sequence.valid); }

  template <class View>
  __device__ __forceinline__ GroupedRows<View> rows(const View& view, int64_t channels) const {
    return {queries, &view, static_cast<int>(channels)};
  }

  // Those of q or dq.
  template <class View>
  __device__ __forceinline__ GroupedRows<View> q_rows(const View& view) const {
    return rows(view, inputs.head_dim);
  }

  __device__ __forceinline__ TokenRows<> columns(const ConstHeadsView& view, int column,
                                                 int64_t channels) const {
    return token_rows(view, sequence.k_origin, kv_head, column, end, channels,
                      gaps_of<Shape>(inputs, sequence, kv_head));
  }

  __device__ __forceinline__ int64_t terms_index(int row) const {
    return row_index(inputs, queries.origin, queries.head(row), queries.query(row));
  }

  __device__ __forceinline__ bool is_partial(int column) const {
    return column < first_whole || column > last_whole;
  }

  __device__ __forceinline__ Range visible(int row, int /*column*/) const {
    return sequence.pattern().keys_of(queries.query(row));
  }

  __device__ __forceinline__ uint64_t hidden_columns(int /*column*/) const { return 0; }

  // Of the mask, over the block's rows. Decoding has no tiles of it, but its gaps say as much.
  __device__ __forceinline__ TileKind kind(int column) const {
    if constexpr (Shape::kPass == Pass::kDecode) {
      const Gaps gaps = key_gaps(inputs, sequence, kv_head);
      const uint32_t* words = gaps.bits + gaps.first_word + column / 32;
      const uint32_t present = Shape::kColumns == 64   ? ~(words[0] & words[1])
                               : Shape::kColumns == 32 ? ~words[0]
                                                       : ~words[0] >> column % 32 & 0xFFFF;
      return present != 0 ? kMixedTile : kHiddenTile;
    }
    const MaskTiles& tiles = blocks.mask_tiles;
    const int end_head = queries.first_head + (tiles.head_stride != 0 ? queries.group.value() : 1);
    const int last_query = queries.query(row_count - 1);
    TileKind kind = 0;
#pragma unroll 1
    for (int head = queries.first_head; head < end_head; ++head) {
#pragma unroll 1
      for (int query = queries.query(0) & -tiles.kSize; query <= last_query; query += tiles.kSize)
        kind |= tiles.at(sequence.index, head, query, column);
    }
    return kind;
  }

  __device__ __forceinline__ int skip_hidden(int column) const {
    if (Shape::kIsLean || !inputs.mask) return column;
    is_whole = scan.found_whole();
    return scan.next(column, step, end, [&](int own) { return kind(own); });
  }

  __device__ __forceinline__ bool needs_mask() const { return !Shape::kIsLean && inputs.mask && !is_whole; }

  __device__ __forceinline__ int64_t mask_offset(int row) const {
    row = min(row, row_count - 1);
    return inputs.mask.offset(sequence.index, queries.head(row), queries.query(row) / blocks.mask_queries);
  }

  __device__ __forceinline__ int mask_column(int column) const { return column / blocks.mask_keys; }

  __device__ __forceinline__ int64_t mask_stride() const { return inputs.mask.channel_stride; }

  __device__ __forceinline__ BiasLine bias_line(int row, int column) const {
    row = min(row, row_count - 1);
    return {inputs.distance_bias, queries.head(row), column - queries.query(row) - position};
  }

  __device__ __forceinline__ float sink(int row) const {
    return sink_of(inputs, sequence.index, queries.head(row));
  }

  __device__ __forceinline__ uint32_t kept(const WeightDropout& rule, int row, int column) const {
    return kept_of_strip<Shape::kColumns>(rule, [&](int own) {
      const int at = row + 8 * own;
      return inputs.dropout_index(sequence.index, queries.head(at), queries.query(at)) + column;
    });
  }
};

// The same over keys that lie in pages.
template <class Shape>
struct PagedWalk : KeyWalk<Shape> {
  const PageTable& table;
  int split_index;

  // The splits share the look at the table, as a NaN in one spoils their merge.
  __device__ __forceinline__ float validity() const {
    return table.has_pages_of(this->sequence, split_index, this->split_count) ? KeyWalk<Shape>::validity()
                                                                              : NAN;
  }

  __device__ __forceinline__ PagedRows columns(const ConstHeadsView& view, int column,
                                               int64_t channels) const {
    PagedRows rows{KeyWalk<Shape>::columns(view, column, channels), &table, this->sequence.index};
    rows.first_offset = view.offset(0, this->kv_head, 0);
    if (table.pool_pages == 0) rows.count = 0;
    return rows;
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
  static constexpr int kBiasStep = -1;
  static constexpr int step = Shape::kColumns;
  static constexpr int split_count = 1;
  static constexpr bool adds_dk = false;
  static constexpr bool adds_dv = false;

  const AttentionInputs& inputs;
  const Blocks& blocks;
  int first_item;
  int end_item;
  int kv_head;
  int first_head;
  int end_head;
  int first_key;

  Span sequence;
  int position = 0;
  int row_count = 0;
  int head = 0;
  int begin = 0;
  int end = 0;
  mutable TileScan scan;
  mutable bool is_whole = false;

  __device__ __forceinline__ QueryWalk(const AttentionInputs& problem, const Blocks& grid, const Work& work)
      : inputs(problem),
        blocks(grid),
        first_item(work.item),
        end_item(items_share_keys(problem) ? problem.batch : work.item + 1),
        kv_head(work.head),
        first_head(work.head * blocks.group.value()),
        end_head(first_head + blocks.group.value()),
        first_key(work.tile * Shape::kRows) {}

  __device__ __forceinline__ void enter_item(int item) {
    sequence = blocks.schedule.sequence(item, inputs);
    if (!Shape::kIsLean) position = first_position(inputs, sequence);
    row_count = sequence.k_len - first_key;
    const Range any =
        sequence.pattern().queries_of_any({first_key, first_key + Shape::kRows}, sequence.q_len);
    begin = any.empty()
                ? 0
                : static_cast<int>(any.begin) & -(inputs.mask ? MaskTiles::kSize : GradientSums::kStripRows);
    end = any.empty() ? 0 : any.end;
  }

  __device__ __forceinline__ void enter_head(int next) { head = next; }

  __device__ __forceinline__ int64_t split_slot(int /*row*/) const { return 0; }

  __device__ __forceinline__ float validity() const { return cuda::validity(inputs, sequence.valid); }

  // Keys beyond the sequence's length are not read, but their gradients are written.
  __device__ __forceinline__ TokenRows<> rows(const ConstHeadsView& view, int64_t channels) const {
    return token_rows(view, sequence.k_origin, kv_head, first_key, sequence.key_count, channels,
                      gaps_of<Shape>(inputs, sequence, kv_head));
  }

  __device__ __forceinline__ TokenRows<HeadsView> rows(const HeadsView& view, int64_t channels) const {
    return token_rows(view, sequence.k_origin, kv_head, first_key, sequence.k_len, channels);
  }

  __device__ __forceinline__ TokenRows<> columns(const ConstHeadsView& view, Step at,
                                                 int64_t channels) const {
    return token_rows(view, sequence.q_origin, at.head, at.query, at.head < end_head ? end : 0, channels);
  }

  __device__ __forceinline__ TokenRows<> q_columns(Step at) const {
    return columns(inputs.q, at, inputs.head_dim);
  }

  __device__ __forceinline__ int64_t terms_index(Step at) const {
    return row_index(inputs, sequence.q_origin, at.head, at.query);
  }

  __device__ __forceinline__ uint32_t strip_of(const GradientSums& sums, Step at) const {
    return sums.strip_of(sequence.index, sequence.q_origin, at.head, at.query);
  }

  __device__ __forceinline__ bool is_partial(int column) const {
    return column + Shape::kColumns > end || !sequence.pattern()
                                                  .keys_of_all({column, column + Shape::kColumns})
                                                  .contains({first_key, first_key + Shape::kRows});
  }

  __device__ __forceinline__ Range visible(int row, int /*column*/) const {
    return sequence.pattern().queries_of_any({first_key + row, first_key + row + 1}, end);
  }

  __device__ __forceinline__ uint64_t hidden_columns(int /*column*/) const { return 0; }

  __device__ __forceinline__ TileKind kind(Step at) const {
    TileKind kind = 0;
#pragma unroll
    for (int row = 0; row < Shape::kRows; row += MaskTiles::kSize)
      kind |= blocks.mask_tiles.at(sequence.index, at.head, at.query, first_key + row);
    return kind;
  }

  __device__ __forceinline__ Step skip_hidden(Step at) const {
    if (Shape::kIsLean || !inputs.mask) return at;
    is_whole = scan.found_whole();
#pragma unroll 1
    for (; at.head < end_head; at = {at.head + 1, begin}) {
      if (at.query == begin) scan.restart();
      at.query = scan.next(at.query, step, end, [&](int query) { return kind({at.head, query}); });
      if (at.query < end) break;
    }
    return at;
  }

  __device__ __forceinline__ bool needs_mask() const { return !Shape::kIsLean && inputs.mask && !is_whole; }

  __device__ __forceinline__ int64_t mask_offset(int row) const {
    return inputs.mask.offset(sequence.index, head, 0,
                              min(first_key + row, sequence.key_count - 1) / blocks.mask_keys);
  }

  __device__ __forceinline__ int mask_column(int column) const { return column / blocks.mask_queries; }

  __device__ __forceinline__ int64_t mask_stride() const { return inputs.mask.token_stride; }

  __device__ __forceinline__ BiasLine bias_line(int row, int column) const {
    return {inputs.distance_bias, head, first_key + row - column - position};
  }

  __device__ __forceinline__ uint32_t kept(const WeightDropout& rule, int row, int column) const {
    return kept_of_transposed_strip<Shape::kColumns>(rule, [&](int own) {
      return inputs.dropout_index(sequence.index, head, column + own) + first_key + (row & ~15);
    });
  }
};

}  // namespace seqkern::cuda::mma
