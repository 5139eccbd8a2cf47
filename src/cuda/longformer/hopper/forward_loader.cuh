// The warps that fetch Longformer's keys and values. A tile is filled in pieces: first those of the global
// tokens, row by row, and then the band's by the copy engine.
#pragma once

#include "cuda/attention/hopper/forward/tile_gaps.cuh"
#include "cuda/attention/key_gaps.h"
#include "cuda/longformer/hopper/forward_work.cuh"
#include "cuda/ptx/mma.cuh"

namespace seqkern::cuda::hopper::forward {

// Copies the rows of the global tokens from the `first` on, and zeros up to the end of the last one's piece.
template <class Config>
__device__ __forceinline__ void gather_rows(typename Storage<Config>::KeyTile& tile,
                                            const ConstHeadsView& source,
                                            const LongformerParameters& parameters,
                                            const LongformerWork& work, int first) {
  using T = typename Config::Element;
  constexpr int kChunk = 16 / sizeof(T);
  constexpr int kLanesPerRow = ptx::kSwizzleBytes / 16;
  const int lane = threadIdx.x % kWarpSize;
  const int* positions = parameters.tokens.positions(work.item) + first;
  const auto* head = static_cast<const T*>(source.data) + source.offset(work.item, work.head, 0);
  const int count = work.globals - first;
  const int rows = min(work.first_key_of_band() - work.first_key - first, Config::kKeys);
  constexpr int kPassRows = kWarpSize / kLanesPerRow;
  const int copied = min((count + kPassRows - 1) & -kPassRows, rows);
#pragma unroll 1
  for (int base = 0; base < copied; base += kWarpSize) {
    const int own_position = base + lane < count ? positions[base + lane] : 0;
#pragma unroll 1
    for (int row = base + lane / kLanesPerRow; row < min(base + kWarpSize, copied); row += kPassRows) {
      const T* from = head + __shfl_sync(kAllLanes, own_position, row) * source.token_stride;
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        const int channel = panel * tile.kPanelColumns + lane % kLanesPerRow * kChunk;
        ptx::copy_async<16>(tile.bytes + tile.offset(row, channel), from + channel,
                            row < count && channel < parameters.problem.head_dim);
      }
    }
  }
#pragma unroll 1
  for (int row = copied + lane; row < rows; row += kWarpSize) tile.clear_row(row);
  ptx::commit_copies();
  ptx::wait_for_copies();
  ptx::fence_async_shared();
}

// Lane i < 4 gets its entry of the walk's present_keys. Every lane finds one bit of all four.
template <class Config>
__device__ __forceinline__ uint32_t present_keys(const TokenIndex& tokens, const LongformerWork& work,
                                                 int first_key) {
  const int lane = threadIdx.x % kWarpSize;
  const int key = first_key + lane / 2 * 8;
  uint32_t eight = ~0U;
  if (key < work.first_key_of_band()) {
    eight = __funnelshift_lc(~0U, 0, max(work.first_key + work.globals - key, 0));
  } else if (key < first_key + Config::kKeys) {
    eight = ~tokens.special(work.item)[key >> 5] >> (key & 31);
  }
  if (__all_sync(kAllLanes, (~eight & 0xFF) == 0)) return ~0U;
  uint32_t present = 0;
#pragma unroll
  for (int owner = 0; owner < 4; ++owner) {
    const uint32_t bits = __ballot_sync(kAllLanes, eight >> (2 * owner + lane % 2) & 1);
    if (lane == owner) present = bits;
  }
  return present;
}

// Has the pieces of a tile fetched that lie in the band.
template <class Config>
__device__ __forceinline__ void load_band(typename Storage<Config>::KeyTile& tile, const ptx::TensorMap& map,
                                          const LongformerWork& work, int first_key, ptx::Mbarrier& full) {
  const int gathered = min(max(work.first_key_of_band() - first_key, 0), Config::kKeys);
  full.arrive_expecting((Config::kKeys - gathered) * (tile.kBytes / Config::kKeys));
#pragma unroll
  for (int row = 0; row < Config::kKeys; row += kPieceKeys) {
    if (row >= gathered) tile.load(map, {work.item, work.head, first_key + row, 0}, full, row);
  }
}

// Keys and values have a warp each, so that neither waits for the other's buffers.
template <class Config, int kStages>
__device__ __forceinline__ void load_longformer_tiles(const LongformerParameters& parameters,
                                                      Storage<Config>& storage,
                                                      typename Storage<Config>::KeyTile (&tiles)[kStages],
                                                      ptx::RingBarriers<kStages, ptx::Release::kByLane>& ring,
                                                      bool are_keys) {
  const int lane = threadIdx.x % kWarpSize;
  const ConstHeadsView& source = are_keys ? parameters.problem.k : parameters.problem.v;
  const ptx::TensorMap& map = are_keys ? parameters.k : parameters.v;
  TileGaps<Config> gaps(storage);
  ptx::RingPosition<kStages> position;
  ptx::RingPosition<Config::kQueryStages> query_position;
  for (LongformerWork work; (work = storage.copy_work(query_position)).steps > 0;) {
    const int keys = (work.steps + kStaggered<Config>)*Config::kKeys;
    const uint32_t* padding = parameters.tokens.padding(work.item);
    const int end = min(work.first_key + keys, parameters.tokens.length);
    const bool is_near_padding = !are_keys && gaps.has_bit_near(padding, work.first_key_of_band(), end);
    for (int first = 0; first < keys; first += Config::kKeys, position.advance()) {
      const bool has_padding = is_near_padding && gaps.find([&](int row) {
        const int key = work.first_key + first + row;
        return key >= work.first_key_of_band() && !Gaps{0, padding}.spare(key, key < end);
      });
      // The copy engine gives zeros for what lies past the end. A work that sees nothing is there already.
      const bool is_padding = has_padding && gaps.found_only_gaps();
      const int first_key = max(work.first_key + first, is_padding ? parameters.tokens.length : INT_MIN);
      ptx::Mbarrier& full = ring.wait_empty(position);
      const auto start = [&](ptx::Mbarrier& arrival) {
        if (ptx::elect_one()) load_band<Config>(tiles[position.stage], map, work, first_key, arrival);
      };
      if (has_padding && !is_padding) {
        gaps.load(tiles[position.stage], start);
        if (ptx::elect_one()) full.arrive();
      } else {
        start(full);
      }
      if (are_keys) {
        const uint32_t present = present_keys<Config>(parameters.tokens, work, work.first_key + first);
        if (lane < 4) storage.walk.present_keys[position.stage][lane] = present;
      }
      if (first < work.globals) gather_rows<Config>(tiles[position.stage], source, parameters, work, first);
      __syncwarp();
      if (lane == 0) full.arrive();
    }
  }
}

}  // namespace seqkern::cuda::hopper::forward
