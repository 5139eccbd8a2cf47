// Tiles of keys in pages of any size, which threads copy row by row.
#pragma once

#include "cuda/attention/hopper/narrow/stream.cuh"
#include "cuda/attention/page_table.h"

namespace seqkern::cuda::hopper::narrow {

__device__ __forceinline__ void arrive_after_copies(ptx::Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

// A warp copies kRows rows from `first_row` on, whose starts its first lanes have found, and each thread
// arrives at `full`. A row that starts at null is read as zeros. The tensor cores can read the tile once that
// barrier has ended, as in FlashAttention-3: a fence would also wait for the copies of later tiles.
template <int kRows, class T, int kColumns>
__device__ __forceinline__ void gather_tile(Tile<T, kColumns>& tile, int first_row, const T* own_row,
                                            int channels, ptx::Mbarrier& full) {
  constexpr int kAcross = kColumns % 128 == 0 ? 16 : 8;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int pass = 0; pass < kRows; pass += kWarpSize / kAcross) {
    const int row = pass + lane / kAcross;
    const auto* from =
        reinterpret_cast<const T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row));
    unsigned char* to = tile.bytes + first_row * ptx::kSwizzleBytes + tile.offset(row, lane % kAcross * 8);
#pragma unroll
    for (int step = 0; step < kColumns; step += 8 * kAcross) {
      const int channel = step + lane % kAcross * 8;
      // With a cache hint, ptxas 13 makes an illegal instruction of this copy.
      ptx::copy_async<16>(to + tile.offset(0, step), from + channel, from && channel < channels);
    }
  }
  arrive_after_copies(full);
}

// The same by the copy engine, which is quicker, if there is a map and each box of kWarpRows rows lies whole
// in one page. `place` is that of the lane's row.
template <int kRows, class T, int kColumns>
__device__ __forceinline__ void fetch_tile(Tile<T, kColumns>& tile, int first_row, const T* own_row,
                                           int channels, const ptx::TensorMap* map, PageTable::Place place,
                                           int head, ptx::Mbarrier& full) {
  const int first_token = __shfl_sync(kAllLanes, place.token, 0, kWarpRows);
  if (!map || !__all_sync(kAllLanes,
                          own_row && place.token == first_token + static_cast<int>(threadIdx.x) % kWarpRows))
    return gather_tile<kRows>(tile, first_row, own_row, channels, full);
#pragma unroll
  for (int row = 0; row < kRows; row += kWarpRows) {
    const ptx::BoxOrigin from{__shfl_sync(kAllLanes, place.page, row), head,
                              __shfl_sync(kAllLanes, place.token, row), 0};
    if (ptx::elect_one()) {
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(full.address()),
                   "n"(Tile<T, kColumns>::kBytes / kTileRows * kWarpRows)
                   : "memory");
      tile.load(*map, from, full, first_row + row);
    }
  }
  __syncwarp();
  arrive_after_copies(full);
}

// A Stream of keys and values that a fifth warp fills. Its copies stall while the memory is busy, which would
// hold up the products of any other.
template <class T, int kColumns, int kStages>
class GatheredStream {
 public:
  struct Storage {
    Tile<T, kColumns> tiles[kStages][2];
    ptx::RingBarriers<kStages> ring;

    // One thread calls it, and a barrier follows.
    __device__ __forceinline__ void init() { ring.init(kThreads / kWarpSize, 2 * kTileRows); }
  };

  __device__ __forceinline__ explicit GatheredStream(Storage& storage) : storage_(storage) {}

  // All that the fifth warp does. Returns whether the pool had the pages of this lane's keys.
  // fetch_more(stage, first key) may start other copies, which arrive with that tile.
  template <class FetchMore>
  __device__ __forceinline__ bool fill(const AttentionInputs& inputs, const PageTable& table,
                                       const ptx::TensorMap* maps, int sequence, const Share& share,
                                       FetchMore fetch_more) {
    constexpr int kHalves = kTileRows / kWarpSize;
    const auto key_of = [&](int first, int half) {
      return share.in_turn(first) + half * kWarpSize + static_cast<int>(threadIdx.x) % kWarpSize;
    };
    PageTable::Place places[kHalves];
    const auto find = [&](int first) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        places[half] =
            table.place(sequence, key_of(first, half), first < share.end && key_of(first, half) < share.end);
    };
    bool has_all = true;
    find(share.begin);
    for (int first = share.begin; first < share.end; first += share.step, position_.advance()) {
      const T* rows[kHalves][2];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const PageTable::Place place = places[half];
        const bool exists = table.is_in_pool(place.page);
        has_all &= exists || key_of(first, half) >= share.end;
        const auto row_in = [&](const ConstHeadsView& view) {
          return exists ? static_cast<const T*>(view.data) + view.offset(place.page, share.head, place.token)
                        : nullptr;
        };
        rows[half][0] = row_in(inputs.k);
        rows[half][1] = row_in(inputs.v);
      }
      const PageTable::Place own[kHalves] = {places[0], places[1]};
      find(first + share.step);
      ptx::Mbarrier& full = storage_.ring.wait_empty(position_);
      fetch_more(position_.stage, share.in_turn(first));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        auto& tiles = storage_.tiles[position_.stage];
        fetch_tile<kWarpSize>(tiles[0], half * kWarpSize, rows[half][0], inputs.head_dim, maps, own[half],
                              share.head, full);
        fetch_tile<kWarpSize>(tiles[1], half * kWarpSize, rows[half][1], inputs.value_dim,
                              maps ? maps + 1 : nullptr, own[half], share.head, full);
      }
    }
    return has_all;
  }

  __device__ __forceinline__ int stage() const { return position_.stage; }

  __device__ __forceinline__ auto& wait() const {
    storage_.ring.wait_full(position_);
    return storage_.tiles[position_.stage];
  }

  __device__ __forceinline__ void advance() {
    storage_.ring.release(position_);
    position_.advance();
  }

 private:
  Storage& storage_;
  ptx::RingPosition<kStages> position_;
};

}  // namespace seqkern::cuda::hopper::narrow
