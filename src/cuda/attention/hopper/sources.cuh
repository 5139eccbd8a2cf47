// How a tile of keys or values reaches shared memory: in one box, or in one for each piece of a page. A whole
// warp calls seek(first key), and then start() for each tensor.
#pragma once

#include "cuda/attention/page_table.h"
#include "cuda/ptx/swizzled_tile.cuh"

namespace seqkern::cuda::hopper {

class InOrderSource {
 public:
  __device__ __forceinline__ InOrderSource(int batch, int head) : origin_{batch, head, 0, 0} {}

  __device__ __forceinline__ void seek(int token) { origin_.token = token; }

  template <class Tile>
  __device__ __forceinline__ void start(Tile& tile, const ptx::TensorMap& map, ptx::Mbarrier& full) const {
    if (!ptx::elect_one()) return;
    full.arrive_expecting(Tile::kBytes);
    tile.load(map, origin_, full);
  }

 private:
  ptx::BoxOrigin origin_;
};

// A lane finds a box. Tiles start at a multiple of its keys, so that it lies within a page.
template <int kTileKeys>
class PagedSource {
 public:
  __device__ __forceinline__ PagedSource(const PageTable& table, int box_keys, int sequence, int head,
                                         int key_count)
      : table_(table), box_keys_(box_keys), sequence_(sequence), head_(head), key_count_(key_count) {}

  // Tiles follow each other, so the table can be read a tile ahead.
  __device__ __forceinline__ void seek(int key) {
    if (next_.token < 0) next_ = place_of(key);
    place_ = next_;
    next_ = place_of(key + kTileKeys);
  }

  template <class Tile>
  __device__ __forceinline__ void start(Tile& tile, const ptx::TensorMap& map, ptx::Mbarrier& full) const {
    if (ptx::elect_one()) full.arrive_expecting(Tile::kBytes);
    // Past the end of a page are zeros.
    const bool exists = table_.is_in_pool(place_.page);
    const PageTable::Place own = exists ? place_ : PageTable::Place{0, table_.page_size.value()};
    // One lane starts them all. A copy that differs among the lanes is compiled to a slower loop.
#pragma unroll 2
    for (int box = 0, row = 0; row < kTileKeys; ++box, row += box_keys_) {
      const int page = __shfl_sync(kAllLanes, own.page, box);
      const int token = __shfl_sync(kAllLanes, own.token, box);
      if (ptx::elect_one()) tile.load(map, {page, head_, token, 0}, full, row);
    }
  }

 private:
  __device__ __forceinline__ PageTable::Place place_of(int first_key) const {
    const int row = threadIdx.x % kWarpSize * box_keys_;
    return table_.place(sequence_, first_key + row, row < kTileKeys && first_key + row < key_count_);
  }

  const PageTable& table_;
  int box_keys_;
  int sequence_;
  int head_;
  int key_count_;
  PageTable::Place place_;
  PageTable::Place next_{-1, -1};
};

}  // namespace seqkern::cuda::hopper
