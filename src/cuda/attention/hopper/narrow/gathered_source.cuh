// A source, as in hopper/sources.cuh, for pages of any size: all threads copy, each warp its own rows.
#pragma once

#include "cuda/attention/hopper/narrow/tiles.cuh"
#include "cuda/attention/page_table.h"

namespace seqkern::cuda::hopper::narrow {

class GatheredSource {
 public:
  struct Tensor {
    ConstHeadsView view;
    int channels;
  };
  static constexpr int kThreads = narrow::kThreads;
  static constexpr int kArrivals = kThreads;

  __device__ __forceinline__ GatheredSource(const PageTable& table, int sequence, int head, int key_count)
      : table_(table), sequence_(sequence), head_(head), key_count_(key_count) {}

  __device__ __forceinline__ void seek(int first_key) {
    const int key = first_key + threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
    place_ = table_.place(sequence_, key, key < key_count_);
  }

  template <class T, int kColumns>
  __device__ __forceinline__ void start(ptx::SwizzledTile<T, kTileRows, kColumns>& tile, const Tensor& tensor,
                                        ptx::Mbarrier& full) const {
    constexpr int kPieces = kColumns / 8;
    const int lane = threadIdx.x % kWarpSize;
    const int channel = lane % kPieces * 8;
    const T* own_row =
        table_.is_in_pool(place_.page)
            ? static_cast<const T*>(tensor.view.data) + tensor.view.offset(place_.page, head_, place_.token)
            : nullptr;
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kWarpSize / kPieces) {
      const int row = pass + lane / kPieces;
      const auto* from =
          reinterpret_cast<const T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row));
      // With a cache hint, ptxas 13 makes an illegal instruction of this copy.
      ptx::copy_async<16>(tile.bytes + tile.offset(threadIdx.x / kWarpSize * kWarpRows + row, channel),
                          from + channel, from && channel < tensor.channels);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address()) : "memory");
  }

 private:
  const PageTable& table_;
  int sequence_;
  int head_;
  int key_count_;
  PageTable::Place place_;
};

}  // namespace seqkern::cuda::hopper::narrow
