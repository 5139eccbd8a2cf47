// What a mask does to each tile of the scores, so that kernels can skip a tile or leave it unmasked. Items,
// heads, queries and keys that share the mask's elements share their tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda {

// The kind of several tiles together is the `or` of theirs.
using TileKind = uint32_t;

inline constexpr TileKind kWholeTile = 1;   // All True, or all 0.
inline constexpr TileKind kHiddenTile = 2;  // All False, or all -inf.
inline constexpr TileKind kMixedTile = kWholeTile | kHiddenTile;

SEQKERN_INLINE bool shows_any(TileKind kind) { return (kind & kWholeTile) != 0; }

struct MaskTiles {
  static constexpr int kSize = 64;

  const uint8_t* kinds = nullptr;
  int64_t item_stride = 0;
  int64_t head_stride = 0;
  int row_stride = 0;
  int column_stride = 0;
  int queries = 0;
  int keys = 0;

  // Absent without a mask. Its address is that which look_through_mask has left.
  static MaskTiles of(const AttentionInputs& inputs);

  SEQKERN_INLINE explicit operator bool() const { return kinds != nullptr; }

  // Of the tile that holds this score. One outside the scores is hidden, and so may be one outside the band.
  SEQKERN_INLINE TileKind at(int item, int head, int query, int key) const {
    const auto row = static_cast<uint32_t>(query);
    const auto column = static_cast<uint32_t>(key);
    if (row >= static_cast<uint32_t>(queries) || column >= static_cast<uint32_t>(keys)) return kHiddenTile;
    return kinds[item * item_stride + head * head_stride + int64_t{row / kSize} * row_stride +
                 int64_t{column / kSize} * column_stride];
  }
};

size_t mask_tiles_size(const AttentionInputs& inputs);

// Finds the kinds, if there is a mask, and points `inputs` at them.
void look_through_mask(const Queue& queue, AttentionInputs& inputs, std::byte* workspace);

}  // namespace seqkern::cuda
