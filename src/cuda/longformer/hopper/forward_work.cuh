// A tile of ordinary rows visits the gathered global keys as though they lay just before its band.
#pragma once

#include "cuda/attention/hopper/forward/work.cuh"
#include "cuda/longformer/hopper/forward.h"

namespace seqkern::cuda::hopper::forward {

template <class Config>
inline constexpr bool kStaggered = staggers(Config::kHeadSize, Config::kFeatures);

struct LongformerWork : Work {
  int globals;
  int clipped_pieces;  // What the start of the sequence cuts off the first query's band.
  uint32_t padding;    // Each warp that computes fills in the word of the bitmap that holds its rows.

  __device__ __forceinline__ int first_key_of_band() const {
    return first_key + ((globals + kPieceKeys - 1) & -kPieceKeys);
  }
};

// The words of a bitmap that hold a tile's rows, one to a lane.
template <class Config>
__device__ __forceinline__ uint32_t bits_of_rows(const uint32_t* bitmap, int first_query) {
  const int word = threadIdx.x % kWarpSize % (Config::kRows / 32);
  return bitmap[max(first_query / 32 + word, 0)];
}

// A whole warp calls it.
template <class Config>
__device__ __forceinline__ LongformerWork longformer_work(const LongformerParameters& parameters,
                                                          const QueryTile<Config>& tile) {
  const TokenIndex& tokens = parameters.tokens;
  const int item = tile.place.item;
  const int globals = tokens.global_count(item);
  const bool has_no_rows =
      __all_sync(kAllLanes, bits_of_rows<Config>(tokens.special(item), tile.first_query) == ~0U);
  const Range keys = has_no_rows ? Range{} : tile.visible_keys();
  LongformerWork work{tile.work_over(keys, parameters.problem)};
  if (!tokens.is_valid(item)) work.validity = NAN;
  int end = static_cast<int>(keys.end);
  if constexpr (kStaggered<Config>) {
    // The longest walk is that of the last warpgroup that skips nothing.
    work.clipped_pieces =
        (max(work.first_key - work.first_query - work.first_shift, 0) + kPieceKeys - 1) / kPieceKeys;
    const int rows = min(work.clipped_pieces + 1, Config::kGroups) * kGroupRows;
    end = min(end, work.first_query + rows + work.last_shift);
  }
  if (keys.empty()) return work;
  work.globals = globals;
  work.first_key -= static_cast<int>(round_up(globals, kPieceKeys));
  work.steps = (end - work.first_key + Config::kKeys - 1) / Config::kKeys;
  return work;
}

}  // namespace seqkern::cuda::hopper::forward
