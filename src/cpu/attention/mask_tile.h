// Fetches a row of the mask, or a tile of it that is transposed like the scores.
#pragma once

#include "cpu/attention/mask_map.h"
#include "cpu/attention/score_rules.h"

namespace seqkern::cpu::SEQKERN_ISA {

// The mask's element for a row and a column, which in a mask of blocks is not a key.
template <class Rows>
const void* mask_element(const AttentionInputs& inputs, const Rows& rows, int64_t row, int64_t column) {
  const Range query{rows.query[row], rows.query[row] + 1};
  return inputs.mask.at(rows.sequence.index, rows.head[row], blocks_of(query, inputs.mask_queries).begin,
                        column);
}

// Calls copy(a block, one of its keys), both counted from the first. The order suits copying in place.
template <class Copy>
void spread_blocks(Range keys, int64_t size, Copy copy) {
  if (size == 1) return;
  const Range blocks = blocks_of(keys, size);
  for (int64_t key = keys.end - 1, block = blocks.end - 1; key >= keys.begin; --key) {
    if (key < block * size) --block;
    copy(block - blocks.begin, key - keys.begin);
  }
}

// Writes what the mask adds to a row's scores, padded with zeros.
template <class Real, class Rows>
void read_mask_row(const AttentionInputs& inputs, const Rows& rows, int64_t row, Range keys, Real* target,
                   int64_t padded) {
  const Range columns = blocks_of(keys, inputs.mask_keys);
  read_row(inputs.mask, mask_element(inputs, rows, row, columns.begin), columns.size(), target, padded);
  spread_blocks(keys, inputs.mask_keys, [&](int64_t block, int64_t key) { target[key] = target[block]; });
}

template <class Tiles>
class MaskTile {
  using Real = typename Tiles::Real;
  static constexpr int64_t kWidth = kLanes<Real>;
  using Rows = RowSet<Tiles::kPanelRows>;

 public:
  MaskTile(const AttentionInputs& inputs, Prefetcher& ahead, WorkspaceCarver& carver)
      : inputs_(inputs),
        mask_(inputs.mask),
        ahead_(ahead),
        bias_(take_dense<Real>(carver, inputs.mask ? Tiles::kTileKeys : 0, Tiles::kPanelRows)) {}

  // Starts to fetch what the next call of load will read. Any sooner, and rows that lie a power of two apart
  // would push each other out of the cache.
  void expect(const Rows& rows, Range keys) const {
    if (mask_.token_stride == 0 || inputs_.has_mask_blocks()) return;
    // A row may start in the middle of a line.
    const int64_t end = lesser(keys.end + kCacheLine / mask_.element_size - 1, inputs_.k_len);
    ahead_.follow(kMaskStream, mask_, rows.row_in(mask_, 0, keys.begin), rows.queries().size(),
                  end - keys.begin);
  }

  Biases<Real> load(const Rows& rows, Range keys, int64_t width) const {
    const Range present = keys.intersect({0, inputs_.k_len});
    if (is_one_row(rows)) {
      read_mask_row(inputs_, rows, 0, present, bias_.data, round_up(keys.size(), kWidth));
      return {bias_.data, 1, true};
    }
    with_mask_type<Real>(mask_.dtype, [&]<class Stored>(Stored) {
      for (int64_t row = 0; row < width; row += kWidth)
        load_lanes<Stored>(rows, row, blocks_of(present, inputs_.mask_keys));
    });
    spread_blocks(present, inputs_.mask_keys, [&](int64_t block, int64_t key) {
      for (int64_t row = 0; row < width; row += kWidth)
        store(&bias_(key, row), SEQKERN_ISA::load(&bias_(block, row)));
    });
    clear(bias_.from(present.size()), keys.size() - present.size(), width);
    return {bias_.data, bias_.pitch};
  }

 private:
  // As with padding.
  bool is_one_row(const Rows& rows) const {
    return (mask_.token_stride == 0 || blocks_of(rows.queries(), inputs_.mask_queries).size() == 1) &&
           (mask_.head_stride == 0 || rows.heads.size() == 1);
  }

  template <class Stored>
  void load_lanes(const Rows& rows, int64_t first_row, Range columns) const {
    const Stored* sources[kWidth];
    for (int64_t lane = 0; lane < kWidth; ++lane) {
      sources[lane] = static_cast<const Stored*>(
          mask_element(inputs_, rows, lesser(first_row + lane, rows.count - 1), columns.begin));
    }
    const int64_t stride = mask_.channel_stride;
    const Matrix<Real> target = bias_.from(0, first_row);
    for (int64_t column = 0; column < columns.size(); column += kWidth) {
      Vec<Real> square[kWidth];
      if (stride == 1 && column + kWidth <= columns.size()) {
        unroll<kWidth>([&](int lane) { square[lane] = load_as<Real>(sources[lane] + column); });
      } else {
        unroll<kWidth>([&](int lane) {
          square[lane] = gather<Real>(sources[lane] + column * stride, stride, columns.size() - column);
        });
      }
      transpose(square);
      unroll<kWidth>([&](int line) { store(target[column + line], square[line]); });
    }
  }

  const AttentionInputs& inputs_;
  const ConstHeadsView& mask_;
  Prefetcher& ahead_;
  Matrix<Real> bias_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
