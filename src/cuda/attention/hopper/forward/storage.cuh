// A block's shared memory.
#pragma once

#include <type_traits>

#include "cuda/attention/hopper/channel_scales.cuh"
#include "cuda/attention/hopper/forward/work.cuh"
#include "cuda/ptx/ring.cuh"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::hopper::forward {

// One warp for the keys, and one for the values.
inline constexpr int kLongformerLoaders = 2;

struct Absent {};

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

template <class Config>
struct Storage {
  using T = typename Config::Element;
  using QueryTile = ptx::SwizzledTile<T, Config::kRows, Config::kHeadSize>;
  using KeyTile = ptx::SwizzledTile<T, Config::kKeys, Config::kHeadSize>;
  template <int kStages>
  using TileRing =
      ptx::RingBarriers<kStages, Config::kLongformer ? ptx::Release::kByLane : ptx::Release::kByWarp>;
  using OutTile = ptx::SwizzledTile<T, kWarpRows, Config::kOutColumns>;
  using MaskTile = ptx::SwizzledTile<uint8_t, kGroupRows, Config::kKeys * Config::kMaskBytes>;

  QueryTile queries[Config::kQueryStages];
  KeyTile keys[Config::kStages];
  KeyTile values[Config::kValueStages];
  [[no_unique_address]] Optional<Config::kCountsByOnes, ptx::SwizzledTile<T, ptx::kWgmmaDepth, 8>>
      ones;  // After the values.
  OutTile outs[Config::kWarps];
  [[no_unique_address]] Optional<Config::kMayMask, MaskTile[Config::kGroups]> masks;
  [[no_unique_address]] Optional<Config::kChannelScale, QueryTile> query_remainders;
  [[no_unique_address]] Optional<Config::kChannelScale, ChannelScales<Config::kHeadSize>> channel_scales;

  // For each tile of keys and each lane % 4, which of that lane's columns hold a key that counts.
  [[no_unique_address]] Optional<Config::kLongformer, uint32_t[Config::kStages][4]> present_keys;
  [[no_unique_address]] Optional<Config::kLongformer, uint32_t[Config::kQueryStages][kWarpSize]> padding_rows;

  Work works[Config::kQueryStages];
  ptx::RingBarriers<Config::kQueryStages, ptx::Release::kByLane> query_ring;
  TileRing<Config::kStages> key_ring;
  TileRing<Config::kValueStages> value_ring;
  ptx::RingBarriers<1> mask_rings[Config::kGroups];
  ptx::Mbarrier unfinished;  // For a tile that the loader has yet to clear rows of.

  // For a warp that follows the work without using the queries.
  __device__ __forceinline__ Work copy_work(ptx::RingPosition<Config::kQueryStages>& position) {
    query_ring.wait_full(position);
    const Work work = works[position.stage];
    query_ring.release(position);
    position.advance();
    return work;
  }

  // A whole warp calls it.
  __device__ __forceinline__ void fill_ones() {
    for (int word = threadIdx.x % kWarpSize; word < sizeof(ones) / sizeof(uint32_t); word += kWarpSize)
      reinterpret_cast<uint32_t*>(ones.bytes)[word] = pack<T>(1, 1);
    ptx::fence_async_shared();
  }

  __device__ __forceinline__ void init_barriers(const Parameters& parameters) {
    const int mask_loaders = parameters.stages_mask ? Config::kGroups : 0;
    const int arrivals = Config::kLongformer ? 2 : 1;  // For the band, and for the gathered keys.
    query_ring.init(Config::kWarps + (Config::kLongformer ? kLongformerLoaders : mask_loaders));
    key_ring.init(Config::kWarps, arrivals);
    value_ring.init(Config::kWarps, arrivals);
    for (auto& ring : mask_rings) ring.init(Config::kWarps / Config::kGroups);
    unfinished.init(1);
    ptx::fence_barrier_init();
  }
};

}  // namespace seqkern::cuda::hopper::forward
