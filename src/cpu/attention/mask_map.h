// Where a mask hides all, and where it changes nothing, by cells of 16 queries and 16 keys.
//
// A part of the mask is surveyed when a task first asks about it, and the answer stays for all the heads and
// items that share it. So there is no pass to wait for, and nothing far outside the band is read.
#pragma once

#include "backend/attention/unseen_keys.h"
#include "cpu/attention/tiling.h"
#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline constexpr int64_t kCellSide = 16;

// Cells are surveyed four at a time, which is a cache line of booleans.
inline constexpr int64_t kStripKeys = 4 * kCellSide;

// What a mask does for some queries to fewer than 64 neighbouring cells of keys, with a bit for each.
struct Cells {
  int64_t first_key = 0;  // A multiple of kStripKeys.
  uint64_t shown = 0;     // It may show a key.
  uint64_t altered = 0;   // It may hide a key, or add to a score.

  // Of the cells that these keys touch.
  uint64_t bits_of(Range keys) const {
    if (keys.empty()) return 0;
    const auto cell_of = [&](int64_t key) { return static_cast<uint64_t>(key - first_key) / kCellSide; };
    return (uint64_t{2} << cell_of(keys.end - 1)) - (uint64_t{1} << cell_of(keys.begin));
  }

  // These three give a part of `keys`, which is empty where there is none.
  Range first_shown_run(Range keys) const {
    const uint64_t bits = shown & bits_of(keys);
    const uint64_t lowest = bits & -bits;
    return span_of(bits & ~(bits + lowest), keys);
  }
  Range shown_span(Range keys) const { return span_of(shown & bits_of(keys), keys); }
  Range altered_span(Range keys) const { return span_of(altered & bits_of(keys), keys); }

 private:
  Range span_of(uint64_t bits, Range keys) const {
    if (bits == 0) return {keys.end, keys.end};
    return keys.intersect({first_key + __builtin_ctzll(bits) * kCellSide,
                           first_key + (64 - __builtin_clzll(bits)) * kCellSide});
  }
};

// The blocks of `size` tokens that these touch. A division is dear, and most masks have no blocks.
inline Range blocks_of(Range tokens, int64_t size) {
  return size == 1 || tokens.empty() ? tokens : Range{tokens.begin / size, (tokens.end - 1) / size + 1};
}

// Whether the mask, of blocks or not, shows a key to any of these queries in any head that shares it.
inline bool blocks_show_key(const AttentionInputs& inputs, int64_t item, int64_t kv_head, Range queries,
                            int64_t key) {
  return mask_shows_key(inputs, item, kv_head, blocks_of(queries, inputs.mask_queries),
                        blocks_of({key, key + 1}, inputs.mask_keys).begin);
}

template <class Real>
class MaskMap {
  // Past this size, strips are surveyed each time: the mask may be a view that takes little memory itself.
  static constexpr double kMostBytes = 16 << 20;

 public:
  // The most keys that one call of `cells` takes.
  static constexpr int64_t kMostKeys = 14 * kStripKeys;

  MaskMap(const AttentionInputs& inputs, WorkspaceCarver& carver) : inputs_(inputs), mask_(inputs.mask) {
    if (!mask_ || has_large_blocks()) return;
    const int64_t items = mask_.batch_stride == 0 ? 1 : inputs.batch;
    heads_ = mask_.head_stride == 0 ? 1 : inputs.q_heads;
    rows_ = mask_.token_stride == 0 ? 1 : ceil_div(inputs.q_len, kCellSide);
    columns_ = ceil_div(inputs.k_len, kStripKeys);
    if (static_cast<double>(items * heads_ * rows_) * static_cast<double>(columns_) > kMostBytes) return;
    count_ = items * heads_ * rows_ * columns_;
    strips_ = carver.take<Strip>(count_);
  }

  explicit operator bool() const { return static_cast<bool>(mask_); }

  // Call at the start of each run.
  void forget() const {
    if (count_ > 0) __builtin_memset(strips_, 0, count_);
  }

  // `first_key` is that of the result. Only the cells that `keys` touch have bits.
  [[gnu::noinline]] Cells cells(int64_t item, Range heads, Range queries, Range keys,
                                int64_t first_key) const {
    Cells found{first_key};
    keys = align_outward(keys, kCellSide).intersect({0, inputs_.k_len});
    if (keys.empty()) return found;
    if (mask_.batch_stride == 0) item = 0;
    if (mask_.head_stride == 0) heads = {0, 1};
    queries = mask_.token_stride == 0 ? Range{0, 1}
                                      : align_outward(queries, kCellSide).intersect({0, inputs_.q_len});
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      if (has_large_blocks()) {
        add_blocks(item, head, queries, keys, found);
      } else {
        add_strips(item, head, queries, keys, found);
      }
    }
    return {first_key, found.shown & found.bits_of(keys), found.altered & found.bits_of(keys)};
  }

  // The keys of a sequence's band, from the first to the last that the mask shows to any query.
  Range shown_span(const Sequence& sequence) const {
    const Range queries{0, sequence.q_len};
    const auto span_in = [&](Range some) {
      return cells(sequence.index, {0, inputs_.q_heads}, queries, some, round_down(some.begin, kStripKeys))
          .shown_span(some);
    };
    const auto is_shown = [&](int64_t key) {
      for (int64_t head = 0; head < (mask_.head_stride == 0 ? 1 : inputs_.kv_heads); ++head) {
        if (blocks_show_key(inputs_, sequence.index, head, queries, key)) return true;
      }
      return false;
    };
    Range keys = sequence.keys_of_any(queries);
    while (!keys.empty() && !is_shown(keys.begin)) {
      const Range rest{keys.begin + 1, lesser(keys.begin + kMostKeys, keys.end)};
      keys.begin = span_in(rest).begin;
    }
    while (!keys.empty() && !is_shown(keys.end - 1)) {
      const Range rest{greater(keys.end - kMostKeys, keys.begin), keys.end - 1};
      const Range shown = span_in(rest);
      keys.end = shown.empty() ? rest.begin : shown.end;
    }
    return keys;
  }

 private:
  // Four bits of `shown`, and above them four of `altered`. Every cell has one or the other, so 0 is unknown.
  using Strip = uint8_t;
  static constexpr Strip kAllMixed = 0xFF;

  // These are read as quickly as their survey would be. A mask that broadcasts over the keys is such a one.
  bool has_large_blocks() const {
    return mask_.channel_stride == 0 ||
           (inputs_.mask_keys > 1 && inputs_.mask_queries * inputs_.mask_keys >= kCellSide * kCellSide);
  }

  void add_blocks(int64_t item, int64_t head, Range queries, Range keys, Cells& found) const {
    const int64_t size = mask_.channel_stride == 0 ? inputs_.k_len : inputs_.mask_keys;
    const Range rows = blocks_of(queries, inputs_.mask_queries);
    const Range columns = blocks_of(keys, size);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      int64_t shown = 0;
      for (int64_t row = rows.begin; row < rows.end; ++row)
        shown += mask_shows(mask_, mask_.offset(item, head, row, column)) ? 1 : 0;
      const uint64_t bits = found.bits_of(keys.intersect({column * size, (column + 1) * size}));
      if (shown > 0) found.shown |= bits;
      if (shown < rows.size() || mask_.dtype != DType::kBool) found.altered |= bits;
    }
  }

  // Threads that survey a strip at the same time store the same.
  void add_strips(int64_t item, int64_t head, Range queries, Range keys, Cells& found) const {
    const Range columns{keys.begin / kStripKeys, ceil_div(keys.end, kStripKeys)};
    const int64_t first_column = found.first_key / kStripKeys;
    for (int64_t query = queries.begin; query < queries.end; query += kCellSide) {
      const int64_t start = ((item * heads_ + head) * rows_ + query / kCellSide) * columns_;
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        Strip strip = strips_ ? __atomic_load_n(strips_ + start + column, __ATOMIC_RELAXED) : 0;
        if (strip == 0) {
          strip = survey(item, head, {query, lesser(query + kCellSide, queries.end)}, column * kStripKeys);
          if (strips_) __atomic_store_n(strips_ + start + column, strip, __ATOMIC_RELAXED);
        }
        found.shown |= (uint64_t{strip} & 15) << 4 * (column - first_column);
        found.altered |= (uint64_t{strip} >> 4) << 4 * (column - first_column);
      }
    }
  }

  [[gnu::noinline]] Strip survey(int64_t item, int64_t head, Range queries, int64_t first_key) const {
    const Range keys{first_key, lesser(first_key + kStripKeys, inputs_.k_len)};
    if (inputs_.mask_keys > 1) {
      Cells found{first_key};
      add_blocks(item, head, queries, keys, found);
      return static_cast<Strip>(found.shown | found.altered << 4);
    }
    const Range rows = blocks_of(queries, inputs_.mask_queries);
    Strip strip = 0;
    with_mask_type<Real>(mask_.dtype, [&]<class Stored>(Stored) {
      const auto* first = static_cast<const Stored*>(mask_.at(item, head, rows.begin, first_key));
      const int64_t stride = mask_.channel_stride;
      const Real corner = *first;
      if (corner != 0 && corner != -kInfinity<Real>) {
        strip = kAllMixed;  // A bias seldom hides anything, and is then better read only once.
      } else if (stride == 1 && keys.size() == kStripKeys) {
        strip = survey_rows(first, rows.size(),
                            [](const Stored* row, int64_t key) { return load_as<Real>(row + key); });
      } else {
        strip = survey_rows(first, rows.size(), [&](const Stored* row, int64_t key) {
          const int64_t count = keys.size() - key;
          const Real last = row[(keys.size() - 1) * stride];
          if (count <= 0) return splat(last);
          const Vec<Real> biases = load_as<Real>(row + key * stride, stride, count);
          return lane_numbers<Real>() < static_cast<Real>(count) ? biases : splat(last);
        });
      }
    });
    return strip;
  }

  template <class Stored, class Load>
  [[gnu::flatten]] Strip survey_rows(const Stored* row, int64_t rows, Load load_biases) const {
    using Bits = BitsOf<Vec<Real>>;
    Bits unlike_hidden[4] = {};
    Bits unlike_zero[4] = {};
    const auto so_far = [&] {
      unsigned strip = 0;
      unroll<4>([&](int cell) {
        strip |= ((any(unlike_hidden[cell] != 0) ? 0x01U : 0) | (any(unlike_zero[cell] != 0) ? 0x10U : 0))
                 << cell;
      });
      return static_cast<Strip>(strip);
    };
    for (int64_t index = 0; index < rows; ++index, row += mask_.token_stride) {
      if (index == 1 && so_far() == kAllMixed) break;
      __builtin_prefetch(row + 2 * kStripKeys, 0, 2);
      unroll<4>([&](int cell) {
        for (int64_t key = 0; key < kCellSide; key += kLanes<Real>) {
          const auto biases = bits_as<Bits>(load_biases(row, cell * kCellSide + key));
          unlike_hidden[cell] |= biases ^ bits_as<Bits>(splat(-kInfinity<Real>));
          unlike_zero[cell] |= biases;
        }
      });
    }
    return so_far();
  }

  const AttentionInputs& inputs_;
  const ConstHeadsView& mask_;
  int64_t heads_ = 0;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t count_ = 0;
  Strip* strips_ = nullptr;  // [item][head][row][column]
};

}  // namespace seqkern::cpu::SEQKERN_ISA
