// A narrow kernel's block, with its item's global tokens.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/longformer/token_index.h"

namespace seqkern::cuda::hopper::narrow {

static_assert(kTileRows == TokenIndex::kFewGlobals);

struct Block : Share {
  unsigned number;
  int splits;
  bool has_many;  // Its item's global tokens are left to other kernels,
  int globals;    // and count as none here.
  const int* positions;

  __device__ __forceinline__ Block(unsigned in_grid, int per_head, const AttentionInputs& inputs,
                                   const TokenIndex& tokens)
      : Share{.item = static_cast<int>(in_grid / per_head / static_cast<unsigned>(inputs.q_heads)),
              .head = static_cast<int>(in_grid / per_head % static_cast<unsigned>(inputs.q_heads)),
              .begin = static_cast<int>(in_grid % per_head * kTileRows),
              .end = tokens.length,
              .step = per_head * kTileRows},
        number(in_grid),
        splits(per_head),
        has_many(tokens.has_many_globals(item)),
        globals(__shfl_sync(kAllLanes, has_many ? 0 : tokens.global_count(item), 0)),
        positions(tokens.positions(item)) {}

  // For rows beyond the global tokens, any valid place.
  __device__ __forceinline__ int position(int row) const { return row < globals ? positions[row] : 0; }

  // Where the block leaves its share of a global row.
  __device__ __forceinline__ int64_t slot(int row) const {
    return (int64_t{number / splits} * kTileRows + row) * splits + number % splits;
  }

  // A tile's bits in one of the index's bitmaps, or any past the last tile.
  __device__ __forceinline__ uint64_t bits(const uint32_t* bitmap, int token) const {
    return *reinterpret_cast<const uint64_t*>(bitmap + (token < end ? token / 32 : 0));
  }

  template <class T, int kColumns>
  __device__ __forceinline__ void gather(Tile<T, kColumns>& tile, const ConstHeadsView& view,
                                         int64_t channels, bool is_compact = false) const {
    gather_rows(tile, view, globals, channels,
                [&](int row) { return view.offset(item, head, is_compact ? row : position(row)); });
  }
};

template <class Storage>
Grid grid_for(const AttentionInputs& inputs, int splits, bool is_early = false) {
  return {.blocks = inputs.batch * inputs.q_heads * splits,
          .threads = kThreads,
          .shared_memory = sizeof(Storage),
          .early = is_early};
}

}  // namespace seqkern::cuda::hopper::narrow
