// Attention's band, without the tiles that a mask hides. The loader tells the others where each step lies.
#pragma once

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/hopper/forward/band_walk.cuh"
#include "cuda/attention/hopper/forward/mask.cuh"
#include "cuda/attention/hopper/forward/masked_loader.cuh"

namespace seqkern::cuda::hopper::forward {

struct MaskedWalk : BandWalk {
  using Work = MaskedWork;

  __device__ __forceinline__ static int followers(const Parameters& parameters) {
    return parameters.stages_mask ? 3 : 2;
  }

  template <class Config>
  __device__ __forceinline__ static Work work_of(const Parameters& parameters,
                                                 const QueryTile<Config>& tile) {
    Work work{BandWalk::work_of(parameters, tile)};
    work.tiles = work.steps;
    work.first_position = first_position(parameters.problem, tile.sequence) + work.keys.shift;
    const int kv_head = work.head / static_cast<uint32_t>(parameters.problem.group_size());
    const Gaps gaps = key_gaps(parameters.problem, tile.sequence, kv_head);
    const int first_key = work.first_key - work.keys.shift;
    const bool has_gaps =
        gaps.bits &&
        TileGaps<Config>::has_bit_near(gaps.bits + gaps.first_word, first_key,
                                       min(first_key + work.tiles * Config::kKeys, tile.sequence.key_count));
    work.first_gap_word = has_gaps ? static_cast<int>(gaps.first_word) : -1;
    // A bias usually peaks at the query's own place, and the softmax's references need not move after that.
    if (parameters.additions.bias) {
      const int own = work.first_query + work.first_position - work.first_key;
      work.first_place = min(max(own, 0) / Config::kKeys, work.tiles - 1);
    }
    work.steps = MaskedTiles<Config>(parameters, work).count_shown();
    if (work.steps == 0) {
      work.first_key = static_cast<int>(parameters.problem.k_len + Config::kKeys - 1) & -Config::kKeys;
      work.steps = work.tiles = 1;
      work.first_place = 0;
    }
    return work;
  }

  template <class Config>
  __device__ __forceinline__ static void load(const Parameters& parameters, Storage<Config>& storage,
                                              int warp) {
    if (warp < 2) {
      load_shown_tiles(parameters, storage, warp == 0);
    } else if (warp == 2) {
      Dispatcher<Config>(parameters, storage).run();
    } else if constexpr (Config::kMayMask) {
      if (parameters.stages_mask) load_masks(parameters, storage);
    }
  }
};

}  // namespace seqkern::cuda::hopper::forward
