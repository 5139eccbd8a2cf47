// A job's keys and values, on their way from the copy engine to the products.
#pragma once

#include <type_traits>

#include "cuda/attention/hopper/backward/storage.cuh"

namespace seqkern::cuda::hopper::backward {

// The 8 channels of a row from `channel`.
template <class Tile>
__device__ __forceinline__ uint4& piece_at(Tile& tile, int row, int channel) {
  return *reinterpret_cast<uint4*>(tile.bytes + Tile::offset(row, channel));
}

// Both warpgroups that hold keys call change(row, channel, piece_of) for every 8 channels of a row.
// piece_of(tile) gives those channels.
template <class Config, class Change>
__device__ __forceinline__ void change_keys(Change change) {
  constexpr int kThreads = Config::kKeyGroups * ptx::kWarpgroupThreads;
  constexpr int kRowVectors = Config::kKeySize / 8;
#pragma unroll 1
  for (int i = threadIdx.x; i < Config::kJobKeys * kRowVectors; i += kThreads) {
    const int row = i / kRowVectors;
    const int channel = i % kRowVectors * 8;
    change(row, channel, [&](auto& tile) -> uint4& { return piece_at(tile, row, channel); });
  }
  ptx::fence_async_shared();
  ptx::named_sync(1, kThreads);
}

// Fetches gathered keys, or clears the hidden ones of a band.
template <class Config>
__device__ __forceinline__ void complete_keys(typename Storage<Config>::Keys& keys, const Job& job,
                                              const Arguments& arguments) {
  if constexpr (Config::kGathers) {
    if (uniform(job.is_gathered)) return Config::Walk::template gather<Config>(arguments, job, keys);
  }
  if (uniform((job.hidden[0] | job.hidden[1] | job.hidden[2] | job.hidden[3]) != 0)) {
    change_keys<Config>([&](int row, int channel, auto piece_of) {
      if (!job.hides(row)) return;
      piece_of(keys.k) = {};
      if (channel < Config::kValueSize) piece_of(keys.v) = {};
    });
  }
}

template <class Config>
__device__ __forceinline__ void scale_keys(typename Storage<Config>::ScaledKeys& keys,
                                           const ChannelScales<Config::kHeadSize>& scales) {
  change_keys<Config>([&](int /*row*/, int channel, auto piece_of) {
    const auto apply = [&](uint32_t& pair, int offset) {
      return scales.template apply<typename Config::T>(pair, channel + offset);
    };
    uint4 piece = piece_of(keys.k);
    piece_of(keys.k_remainder) = {apply(piece.x, 0), apply(piece.y, 2), apply(piece.z, 4), apply(piece.w, 6)};
    piece_of(keys.k) = piece;
  });
}

// A warpgroup's rows of K or V as the left side of a product.
template <class Tile>
struct KeysInShared {
  const Tile& tile;
  int row;

  __device__ __forceinline__ KeysInShared(const Tile& keys, int first_row, int /*warp_row*/)
      : tile(keys), row(first_row) {}
  __device__ __forceinline__ auto from(int channel) const { return tile.summing_columns(row, channel); }
};

// Where registers are spare, this saves shared memory's bandwidth.
template <class Tile>
struct KeysInRegisters {
  static constexpr int kChannels = Tile::kPanels * Tile::kPanelColumns;

  uint32_t pairs[kChannels / 4];

  __device__ __forceinline__ KeysInRegisters(const Tile& keys, int /*first_row*/, int warp_row) {
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += ptx::kWgmmaDepth) {
      keys.read_block(warp_row, channel, pairs + channel / 4);
    }
  }
  __device__ __forceinline__ const uint32_t* from(int channel) const { return pairs + channel / 4; }
};

template <class Tile, bool kInRegisters>
using KeyOperand = std::conditional_t<kInRegisters, KeysInRegisters<Tile>, KeysInShared<Tile>>;

}  // namespace seqkern::cuda::hopper::backward
