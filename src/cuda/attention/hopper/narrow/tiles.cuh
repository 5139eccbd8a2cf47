// The tiles of the narrow kernels, and a thread's part in them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/attention_problem.h"
#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/hopper/narrow/tiling.h"
#include "cuda/launch.cuh"
#include "cuda/pairs.cuh"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::hopper::narrow {

inline constexpr int kThreads = ptx::kWarpgroupThreads;
inline constexpr int kWarpRows = 16;
inline constexpr int kPanelChannels = 64;

template <class T, int kColumns>
using Tile = ptx::SwizzledTile<T, kTileRows, kColumns>;

// A thread's share of a square tile.
inline constexpr int kValues = kTileRows / 2;
using Values = float[kValues];
using Pairs = uint32_t[kValues / 2];

__device__ __forceinline__ int warp_row() {
  return __shfl_sync(kAllLanes, threadIdx.x % kThreads / kWarpSize * kWarpRows, 0);
}

// The first or the second of the rows that a thread holds.
__device__ __forceinline__ int tile_row(int row) {
  return threadIdx.x % kThreads / kWarpSize * kWarpRows + first_row_in_warp() + 8 * row;
}

template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char narrow_memory[];
  return *reinterpret_cast<Storage*>(narrow_memory);
}

// Starts to copy `count` rows, with zeros after them. offset_of(row) is where one starts in the view.
template <class T, int kColumns, class OffsetOf>
__device__ __forceinline__ void gather_rows(Tile<T, kColumns>& tile, const ConstHeadsView& view, int count,
                                            int64_t channels, OffsetOf offset_of) {
  constexpr int kPieces = kColumns / 8;
  constexpr int kPassRows = kThreads / kPieces;
  const int first_row = threadIdx.x / kPieces;
  const int channel = threadIdx.x % kPieces * 8;
  // An offset may take a load, and all of those are under way before the first copy.
  int64_t offsets[kTileRows / kPassRows];
#pragma unroll
  for (int row = 0; row < kTileRows; row += kPassRows) offsets[row / kPassRows] = offset_of(first_row + row);
#pragma unroll
  for (int row = 0; row < kTileRows; row += kPassRows) {
    const T* from = static_cast<const T*>(view.data) + offsets[row / kPassRows] + channel;
    ptx::copy_async<16>(tile.bytes + tile.offset(first_row + row, channel), from,
                        first_row + row < count && channel < channels);
  }
  ptx::commit_copies();
}

// Of the warpgroup that multiplies, beside which a block may have a warp that loads.
inline constexpr int kGroupBarrier = 15;

// After this, the tensor cores can read what any thread has gathered or written.
__device__ __forceinline__ void publish_tiles() {
  ptx::wait_for_copies();
  ptx::fence_async_shared();
  ptx::named_sync(kGroupBarrier, kThreads);
}

// Rows that may hold NaN, which a weight of zero would not remove. `rows` has a bit for each.
template <class... Tiles>
__device__ __forceinline__ void clear_rows(uint64_t rows, Tiles&... tiles) {
  if (rows == 0) return;
  if (threadIdx.x < kTileRows && (rows >> threadIdx.x & 1) != 0) (tiles.clear_row(threadIdx.x), ...);
  publish_tiles();
}

// `columns` has a bit for each.
__device__ __forceinline__ void hide_columns(Values& scores, uint64_t columns) {
  if (columns == 0) return;
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    scores[i] = columns >> first_column() >> column_of(i) & 1 ? -INFINITY : scores[i];
}

// Calls visit(T{}, std::integral_constant<int, columns of a tile>).
template <class Visit>
void with_tile_type(const AttentionInputs& inputs, Visit visit) {
  const auto with_columns = [&](auto element) {
    if (greater(inputs.head_dim, inputs.value_dim) <= kPanelChannels)
      return visit(element, std::integral_constant<int, kPanelChannels>{});
    visit(element, std::integral_constant<int, kMostChannels>{});
  };
  inputs.dtype == DType::kF16 ? with_columns(Float16{}) : with_columns(BFloat16{});
}

}  // namespace seqkern::cuda::hopper::narrow
