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

// A lane takes a box. Tiles start at a multiple of its keys, so that it lies within a page.
template <int kTileKeys>
class PagedSource {
 public:
  __device__ __forceinline__ PagedSource(const PageTable& table, int box_keys, int sequence, int head,
                                         int key_count)
      : table_(table),
        row_(threadIdx.x % kWarpSize * box_keys),
        sequence_(sequence),
        head_(head),
        key_count_(key_count) {}

  __device__ __forceinline__ void seek(int key) {
    place_ = table_.place(sequence_, key + row_, row_ < kTileKeys && key + row_ < key_count_);
  }

  template <class Tile>
  __device__ __forceinline__ void start(Tile& tile, const ptx::TensorMap& map, ptx::Mbarrier& full) const {
    if (row_ == 0) full.arrive_expecting(Tile::kBytes);
    __syncwarp();
    // Past the end of a page are zeros.
    const bool exists = table_.is_in_pool(place_.page);
    if (row_ < kTileKeys)
      tile.load(map, {exists ? place_.page : 0, head_, exists ? place_.token : table_.page_size.value(), 0},
                full, row_);
    __syncwarp();
  }

 private:
  const PageTable& table_;
  int row_;
  int sequence_;
  int head_;
  int key_count_;
  PageTable::Place place_;
};

}  // namespace seqkern::cuda::hopper
