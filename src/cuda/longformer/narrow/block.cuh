// A narrow kernel's block, with its item's global tokens.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/longformer/passes.h"

namespace seqkern::cuda::hopper::narrow {

static_assert(kTileRows == TokenIndex::kFewGlobals);

// The blocks of a head share out its tokens, and where there are several tiles of global ones, those first.
struct Block : Share {
  bool has_many;  // Its item's global tokens are left to other kernels,
  int globals;    // and count as none here. Otherwise these are those of its tile.
  int first_global;
  int splits;  // The blocks of a tile.
  int64_t first_slot;
  const int* positions;

  // `most_globals` are at most a tile for each of the head's blocks.
  __device__ __forceinline__ Block(unsigned in_grid, int per_head, const AttentionInputs& inputs,
                                   const TokenIndex& tokens, int most_globals = kTileRows)
      : Share{.item = static_cast<int>(in_grid / per_head / static_cast<unsigned>(inputs.q_heads)),
              .head = static_cast<int>(in_grid / per_head % static_cast<unsigned>(inputs.q_heads)),
              .end = tokens.length} {
    const int count = __shfl_sync(kAllLanes, tokens.global_count(item), 0);
    has_many = count > most_globals;
    splits = most_globals > kTileRows ? longformer::split_count(per_head, count, kTileRows) : per_head;
    const int own = in_grid % per_head;
    first_global = most_globals > kTileRows ? own / splits * kTileRows : 0;
    globals = has_many ? 0 : min(max(count - first_global, 0), kTileRows);
    const int split = most_globals > kTileRows ? own % splits : own;
    begin = split * kTileRows;
    step = splits * kTileRows;
    first_slot = int64_t{in_grid - own} * kTileRows + first_global * splits + split;
    positions = tokens.positions(item) + first_global;
  }

  // For rows beyond the global tokens, any valid place.
  __device__ __forceinline__ int position(int row) const { return row < globals ? positions[row] : 0; }

  // Where the block leaves its share of a global row.
  __device__ __forceinline__ int64_t slot(int row) const { return first_slot + row * splits; }

  // A tile's bits in one of the index's bitmaps, or any past the last tile.
  __device__ __forceinline__ uint64_t bits(const uint32_t* bitmap, int token) const {
    return *reinterpret_cast<const uint64_t*>(bitmap + (token < end ? token / 32 : 0));
  }

  template <class T, int kColumns>
  __device__ __forceinline__ void gather(Tile<T, kColumns>& tile, const ConstHeadsView& view,
                                         int64_t channels, bool is_compact = false) const {
    gather_rows(tile, view, globals, channels, [&](int row) {
      return view.offset(item, head, is_compact ? first_global + row : position(row));
    });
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
