// A block's shared memory.
#pragma once

#include <type_traits>

#include "cuda/attention/hopper/channel_scales.cuh"
#include "cuda/attention/hopper/forward/step_note.cuh"
#include "cuda/attention/hopper/forward/work.cuh"
#include "cuda/ptx/ring.cuh"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::hopper::forward {

struct Absent {};

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

template <class Config>
struct Storage {
  using T = typename Config::Element;
  using Walk = typename Config::Walk;
  using Work = typename Config::Work;
  using QueryRows = ptx::SwizzledTile<T, Config::kRows, Config::kHeadSize>;
  using KeyTile = ptx::SwizzledTile<T, Config::kKeys, Config::kHeadSize>;
  using ValueTile = ptx::SwizzledTile<T, Config::kKeys, Config::kValueSize>;
  template <int kStages>
  using TileRing = ptx::RingBarriers<kStages, Walk::kTileRelease>;
  using OutTile = ptx::SwizzledTile<T, kWarpRows, Config::kOutColumns>;
  using MaskTile = ptx::SwizzledTile<uint8_t, kGroupRows, Config::kKeys * Config::kMaskBytes>;

  QueryRows queries[Config::kQueryStages];
  KeyTile keys[Config::kStages];
  ValueTile values[Config::kValueStages];
  // After the values.
  [[no_unique_address]] Optional<Config::kCountsByOnes, ptx::SwizzledTile<T, ptx::kWgmmaDepth, 8>> ones;
  OutTile outs[Config::kWarps];
  [[no_unique_address]] Optional<Config::kMayMask, MaskTile[Config::kGroups]> masks;
  [[no_unique_address]] Optional<Config::kChannelScale, QueryRows> query_remainders;
  [[no_unique_address]] Optional<Config::kChannelScale, ChannelScales<Config::kHeadSize>> channel_scales;

  [[no_unique_address]] typename Walk::template Shared<Config> walk;
  // One with each tile of keys.
  [[no_unique_address]] Optional<Config::kHasNotes, StepNote[Config::kStages]> notes;
  Work works[Config::kQueryStages];
  ptx::RingBarriers<Config::kQueryStages, ptx::Release::kByLane> query_ring;
  TileRing<Config::kStages> key_ring;
  TileRing<Config::kValueStages> value_ring;
  ptx::RingBarriers<1> mask_rings[Config::kGroups];
  ptx::Mbarrier unfinished[2];  // For a tile that a loader has yet to clear rows of.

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
    query_ring.init(Config::kWarps + Walk::followers(parameters));
    key_ring.init(Config::kWarps, Walk::kTileWriters);
    value_ring.init(Config::kWarps, Walk::kTileWriters);
    for (auto& ring : mask_rings) ring.init(Config::kWarps / Config::kGroups);
    for (auto& barrier : unfinished) barrier.init(1);
    ptx::fence_barrier_init();
  }
};

}  // namespace seqkern::cuda::hopper::forward
