// Attention's band, over keys that lie in pages.
#pragma once

#include "cuda/attention/hopper/forward/band_walk.cuh"
#include "cuda/attention/hopper/forward/kernel.cuh"

namespace seqkern::cuda::hopper::forward {

struct PagedWalk : BandWalk {
  using Parameters = PagedParameters;

  static constexpr bool kTrains = false;

  __device__ __forceinline__ static int followers(const forward::Parameters&) { return 2; }

  template <class Config>
  __device__ __forceinline__ static Work work_of(const Parameters& parameters,
                                                 const QueryTile<Config>& tile) {
    Range keys = tile.visible_keys();
    if (!keys.empty()) keys.begin &= -parameters.box_keys;
    Work work = work_over(keys, parameters, tile);
    if (!parameters.pages.has_pages_of(tile.sequence)) work.validity = NAN;
    return work;
  }

  template <class Config>
  __device__ __forceinline__ static void load(const Parameters& parameters, Storage<Config>& storage,
                                              int warp) {
    const auto source_of = [&](const Work& work, int kv_head) {
      return PagedSource<Config::kKeys>(parameters.pages, parameters.box_keys, work.item, kv_head,
                                        work.key_count);
    };
    if (warp == 0) {
      Loader<Config, Loads::kKeys>(parameters, storage).follow(source_of);
    } else if (warp == 2) {
      Loader<Config, Loads::kValues>(parameters, storage).follow(source_of);
    } else if (warp == 1) {
      Dispatcher<Config>(parameters, storage).run();
    }
  }
};

template <class T>
void launch_paged(const Queue& queue, int head_size, Features features, const PagedParameters& parameters) {
  with_one_of<0, kCap>(features, [&](auto listed) {
    launch_by_head_size<T, decltype(listed)::value, PagedWalk>(queue, head_size, parameters);
  });
}

}  // namespace seqkern::cuda::hopper::forward
