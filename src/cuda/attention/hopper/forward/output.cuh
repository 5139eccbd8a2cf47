// A warp's rows of the result, on their way out. Each function takes what gives the pair of channels that an
// accumulator holds from register i on.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
struct WarpOutput {
  using Tile = typename Storage<Config>::OutTile;

  const Parameters& parameters;
  Tile& tile;
  Row row;
  int first_channel;

  // It does not wait for them to arrive.
  template <class PairAt>
  __device__ __forceinline__ void send(PairAt rounded_at) const {
#pragma unroll
    for (int first = 0; first < Config::kGroupChannels; first += Config::kOutColumns)
      send_columns(first, rounded_at);
  }

  // The remainders only pass through the tile, as the copy engine would hold on to it. They leave last, since
  // the fence before a copy would wait for them.
  template <class PairAt, class RemaindersAt>
  __device__ __forceinline__ void send(PairAt rounded_at, RemaindersAt remainders_at) const {
    constexpr int kLanesPerRow = 8;
    constexpr int kPassRows = kWarpSize / kLanesPerRow;
    constexpr int kPasses = kWarpRows / kPassRows;
    constexpr int kPanels = Tile::kPanels;
    const unsigned lane = thread_in_branch() % kWarpSize;
    const int own_row = lane / kLanesPerRow;
    const int own_column = lane % kLanesPerRow * (Tile::kPanelColumns / kLanesPerRow);
#pragma unroll
    for (int first = 0; first < Config::kGroupChannels; first += Config::kOutColumns) {
      fill_tile(first, remainders_at);
      __syncwarp();
      uint4 pieces[kPasses][kPanels];
#pragma unroll
      for (int i = 0; i < kPasses * kPanels; ++i) {
        const uint32_t offset = Tile::offset(own_row + i / kPanels * kPassRows, own_column);
        pieces[i / kPanels][i % kPanels] =
            *reinterpret_cast<const uint4*>(tile.bytes + offset + i % kPanels * Tile::kPanelBytes);
      }
      send_columns(first, rounded_at);

      const HeadsView& view = parameters.problem.out_remainder;
      const int query = row.query - lane / 4 + own_row;
      const int channels =
          static_cast<int>(parameters.problem.value_dim) - first_channel - first - own_column;
      auto* to = static_cast<BFloat16*>(view.data) + view.offset(row.item, row.head, query) + first_channel +
                 first + own_column;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, to += kPassRows * view.token_stride) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          if (has_row(query + pass * kPassRows) && panel * Tile::kPanelColumns < channels)
            __stcs(reinterpret_cast<uint4*>(to + panel * Tile::kPanelColumns), pieces[pass][panel]);
        }
      }
    }
  }

  template <class PairAt>
  __device__ __forceinline__ void write_floats(PairAt pair_at) const {
    const HeadsView& view = parameters.problem.out;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = row.query + 8 * r;
      const int channels =
          has_row(query) ? static_cast<int>(parameters.problem.value_dim) - first_channel : 0;
      float* to = static_cast<float*>(view.data) + view.offset(row.item, row.head, query) + first_channel +
                  thread_in_branch() % 4 * 2;
#pragma unroll
      for (int i = 2 * r; i < Config::kGroupChannels / 2; i += 4) {
        if (column_of(i) < channels) *reinterpret_cast<float2*>(to + column_of(i)) = pair_at(i);
      }
    }
  }

 private:
  __device__ __forceinline__ bool has_row(int query) const {
    return static_cast<uint32_t>(query) < static_cast<uint32_t>(parameters.problem.q_len);
  }

  template <class PairAt>
  __device__ __forceinline__ void send_columns(int first, PairAt pair_at) const {
    fill_tile(first, pair_at);
    ptx::fence_async_shared();
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0 && row.query >= 0) {
      tile.store(parameters.out, {row.item, row.head, row.query, first_channel + first});
      ptx::bulk_commit();
    }
  }

  template <class PairAt>
  __device__ __forceinline__ void fill_tile(int first, PairAt pair_at) const {
    ptx::bulk_wait_read();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < Config::kOutColumns; column += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 8; j += 2) pairs[j / 2] = pair_at((first + column) / 2 + j);
      tile.write_block(0, column, pairs);
    }
  }
};

}  // namespace seqkern::cuda::hopper::forward
