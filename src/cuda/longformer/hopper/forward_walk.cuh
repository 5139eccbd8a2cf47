// The ordinary rows on attention's forward kernel. attention/hopper/forward/band_walk.cuh explains walks.
#pragma once

#include "cuda/attention/hopper/forward/dispatcher.cuh"
#include "cuda/attention/hopper/forward/kernel.cuh"
#include "cuda/longformer/hopper/forward_loader.cuh"
#include "cuda/longformer/hopper/forward_pattern.cuh"

namespace seqkern::cuda::hopper::forward {

struct LongformerWalk {
  using Parameters = LongformerParameters;
  using Work = LongformerWork;

  template <class Config>
  using Cursor = std::conditional_t<kStaggered<Config>, StaggeredCursor<Config>, TileCursor<Config>>;
  template <class Config>
  using Pattern = BandAndGlobals<Config>;

  static constexpr bool kMayPack = false;
  static constexpr bool kMaySink = false;
  static constexpr bool kTrains = true;
  static constexpr int kTileWriters = 2;  // For the band, and for the gathered keys.
  static constexpr ptx::Release kTileRelease = ptx::Release::kByLane;

  static constexpr Tiling tiling(int head_size, Features features) {
    return longformer_tiling(head_size, features);
  }

  template <class Config>
  struct Shared {
    // For each tile of keys and each lane % 4, which of that lane's columns hold a key that counts.
    uint32_t present_keys[Config::kStages][4];
    uint32_t padding_rows[Config::kQueryStages][kWarpSize];

    __device__ __forceinline__ void publish(const Parameters& parameters, const Work& work, int stage) {
      padding_rows[stage][threadIdx.x % kWarpSize] =
          bits_of_rows<Config>(parameters.tokens.padding(work.item), work.first_query);
      __syncwarp();
    }

    __device__ __forceinline__ void receive(Work& work, int stage, int warp_row) const {
      work.padding = padding_rows[stage][warp_row / 32];
      work.queries = work.keys = {work.item, 0};  // The batch is dense, which saves registers.
    }
  };

  // The companion reads the index and the inputs without waiting, which the kernel has done before it starts.
  __device__ __forceinline__ static int working_blocks(const Parameters& parameters) {
    return parameters.division.working_blocks(gridDim.x, parameters.tokens);
  }

  __device__ __forceinline__ static int followers(const forward::Parameters&) { return 2; }

  template <class Config>
  __device__ __forceinline__ static Work work_of(const Parameters& parameters,
                                                 const QueryTile<Config>& tile) {
    return longformer_work(parameters, tile);
  }

  template <class Config>
  __device__ __forceinline__ static void load(const Parameters& parameters, Storage<Config>& storage,
                                              int warp) {
    if (warp == 0) {
      load_longformer_tiles(parameters, storage, storage.keys, storage.key_ring, /*are_keys=*/true);
    } else if (warp == 1) {
      load_longformer_tiles(parameters, storage, storage.values, storage.value_ring, /*are_keys=*/false);
    } else if (warp == 2) {
      Dispatcher<Config>(parameters, storage).run();
    }
  }
};

template <class T>
void launch_longformer(const Queue& queue, int head_size, Features features,
                       const LongformerParameters& parameters) {
  if (features == kDropout) return launch_kernel<T, 64, kDropout, LongformerWalk>(queue, parameters);
  with_one_of<0, kGeneral>(features, [&](auto listed) {
    launch_by_head_size<T, decltype(listed)::value, LongformerWalk>(queue, head_size, parameters);
  });
}

}  // namespace seqkern::cuda::hopper::forward
