// Attention's walk. A walk says which keys a tile of queries visits, and how they reach shared memory.
// Another pattern of keys is another walk with these members, and the same main loop.
#pragma once

#include "cuda/attention/hopper/forward/loader.cuh"
#include "cuda/attention/hopper/forward/pattern.cuh"
#include "cuda/attention/row_end.cuh"

namespace seqkern::cuda::hopper::forward {

struct BandWalk {
  using Parameters = forward::Parameters;  // These two, or what is derived from them.
  using Work = forward::Work;

  template <class Config>
  using Cursor = TileCursor<Config>;  // Finds a step's keys in the rings.
  template <class Config>
  using Pattern = BandPattern<Config>;  // Hides scores, and draws dropout.

  static constexpr bool kMayPack = true;
  static constexpr bool kMaySink = true;
  static constexpr bool kTrains = true;   // Only then does it give an exact out.
  static constexpr int kTileWriters = 1;  // The arrivals that fill a tile of keys.
  static constexpr ptx::Release kTileRelease = ptx::Release::kByWarp;

  static constexpr Tiling tiling(int head_size, Features features) { return tiling_of(head_size, features); }

  // Its own part of shared memory, in which it can pass more with a work.
  template <class Config>
  struct Shared {
    __device__ __forceinline__ void publish(const Parameters&, const Work&, int /*stage*/) {}
    __device__ __forceinline__ void receive(Work&, int /*stage*/, int /*warp_row*/) const {}
  };

  // The blocks from this many on end at once.
  __device__ __forceinline__ static int working_blocks(const Parameters&) { return gridDim.x; }

  // The loading warps that call Storage::copy_work.
  __device__ __forceinline__ static int followers(const Parameters& parameters) {
    return parameters.looks_ahead ? 1 : 0;
  }

  // A whole warp calls it.
  template <class Config>
  __device__ __forceinline__ static Work work_of(const Parameters& parameters,
                                                 const QueryTile<Config>& tile) {
    return work_over(tile.visible_keys(), parameters, tile);
  }

  template <class Config>
  __device__ __forceinline__ static Work work_over(Range keys, const Parameters& parameters,
                                                   const QueryTile<Config>& tile) {
    Work work = tile.work_over(keys, parameters.problem);
    work.sink = sink_of(parameters.problem, work.item, work.head);
    return work;
  }

  // The four warps of the first warpgroup call it.
  template <class Config>
  __device__ __forceinline__ static void load(const Parameters& parameters, Storage<Config>& storage,
                                              int warp) {
    if (Config::kHeadSize != 64 || !parameters.looks_ahead) {
      if (warp == 0) Loader<Config>(parameters, storage).run();
    } else if (warp == 0) {
      Loader<Config>(parameters, storage).follow([](const Work& work, int kv_head) {
        return InOrderSource(work.keys.batch, kv_head);
      });
    } else if (warp == 1) {
      Dispatcher<Config>(parameters, storage).run();
    }
  }
};

}  // namespace seqkern::cuda::hopper::forward
