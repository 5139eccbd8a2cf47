#pragma once

#include "cuda/attention/hopper/narrow/tiles.cuh"
#include "cuda/attention/hopper/sources.cuh"
#include "cuda/ptx/ring.cuh"

namespace seqkern::cuda::hopper::narrow {

// A block's tiles of a head's tokens.
struct Share {
  int item;
  int head;
  int begin;
  int end;
  int step;  // Between the first tokens of the tiles.
};

// The same tokens of several tensors, a tile at a time.
template <class T, int kColumns, int kTensors, int kStages, class Source = InOrderSource>
class Stream {
 public:
  struct Storage {
    Tile<T, kColumns> tiles[kStages][kTensors];
    ptx::Mbarrier loaded[kStages];
  };

  // Only the first `wanted` tensors are loaded. A barrier must follow before the first `wait`.
  __device__ __forceinline__ Stream(Storage& storage, const typename Source::Tensor (&maps)[kTensors],
                                    int wanted, const Share& share, const Source& source)
      : storage_(storage),
        maps_(maps),
        wanted_(wanted),
        share_(share),
        next_token_(share.begin),
        source_(source) {
    if (!is_loader_) return;
    source_.seek(next_token_);
    if (threadIdx.x == 0) {
      for (ptx::Mbarrier& barrier : storage.loaded) barrier.init(kTensors * Source::kArrivals);
      ptx::fence_barrier_init();
    }
    kAllLoad ? __syncthreads() : __syncwarp();
    for (int stage = 0; stage < kStages; ++stage) load(stage);
  }

  __device__ __forceinline__ Stream(Storage& storage, const typename Source::Tensor (&maps)[kTensors],
                                    int wanted, const Share& share)
      : Stream(storage, maps, wanted, share, {share.item, share.head}) {}

  __device__ __forceinline__ auto& wait() const {
    storage_.loaded[position_.stage].wait(position_.lap);
    if constexpr (kAllLoad) ptx::fence_async_shared();
    return storage_.tiles[position_.stage];
  }

  // After the thread's products with the tiles have ended.
  __device__ __forceinline__ void advance() {
    __syncthreads();
    load(position_.stage);
    position_.advance();
  }

 private:
  static constexpr bool kAllLoad = Source::kThreads == kThreads;

  __device__ __forceinline__ void load(int stage) {
    if (!is_loader_ || next_token_ >= share_.end) return;
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      if (tensor < wanted_) {
        source_.start(storage_.tiles[stage][tensor], maps_[tensor], storage_.loaded[stage]);
      } else if (threadIdx.x == 0) {
        storage_.loaded[stage].arrive();
      }
      __syncwarp();
    }
    next_token_ += share_.step;
    source_.seek(next_token_);  // A step ahead, since it may read a table.
  }

  Storage& storage_;
  const typename Source::Tensor (&maps_)[kTensors];
  int wanted_;
  Share share_;
  int next_token_;
  Source source_;
  bool is_loader_ = kAllLoad || warp_row() == 0;
  ptx::RingPosition<kStages> position_;
};

}  // namespace seqkern::cuda::hopper::narrow
