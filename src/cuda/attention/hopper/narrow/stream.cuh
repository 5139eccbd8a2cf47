#pragma once

#include "cuda/attention/hopper/narrow/tiles.cuh"
#include "cuda/ptx/ring.cuh"

namespace seqkern::cuda::hopper::narrow {

// A block's tiles of a head's tokens.
struct Share {
  int item;
  int head;
  int begin;
  int end;
  int step;                  // Between the first tokens of the tiles.
  bool is_reversed = false;  // Only a GatheredStream can be.

  // The first token of the tile whose turn it is.
  __device__ __forceinline__ int in_turn(int turn) const {
    return is_reversed ? begin + (end - 1 - begin) / step * step - (turn - begin) : turn;
  }
};

// The same tokens of several tensors, a tile at a time.
template <class T, int kColumns, int kTensors, int kStages>
class Stream {
 public:
  struct Storage {
    Tile<T, kColumns> tiles[kStages][kTensors];
    ptx::Mbarrier loaded[kStages];
  };

  // Only the first `wanted` tensors are loaded. A barrier must follow before the first `wait`.
  __device__ __forceinline__ Stream(Storage& storage, const ptx::TensorMap (&maps)[kTensors], int wanted,
                                    const Share& share)
      : storage_(storage), maps_(maps), wanted_(wanted), share_(share) {
    if (!is_loader_) return;
    if (threadIdx.x == 0) {
      for (ptx::Mbarrier& barrier : storage.loaded) barrier.init(kTensors);
      ptx::fence_barrier_init();
    }
    __syncwarp();
    for (int stage = 0; stage < kStages; ++stage) load(stage);
  }

  __device__ __forceinline__ auto& wait() const {
    storage_.loaded[position_.stage].wait(position_.lap);
    return storage_.tiles[position_.stage];
  }

  // After the thread's products with the tiles have ended.
  __device__ __forceinline__ void advance() {
    __syncthreads();
    load(position_.stage);
    position_.advance();
  }

 private:
  __device__ __forceinline__ void load(int stage) {
    if (!is_loader_ || next_token_ >= share_.end) return;
    if (ptx::elect_one()) {
      ptx::Mbarrier& loaded = storage_.loaded[stage];
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        loaded.arrive_expecting(tensor < wanted_ ? Tile<T, kColumns>::kBytes : 0);
        if (tensor < wanted_)
          storage_.tiles[stage][tensor].load(maps_[tensor], {share_.item, share_.head, next_token_, 0},
                                             loaded);
      }
    }
    __syncwarp();
    next_token_ += share_.step;
  }

  Storage& storage_;
  const ptx::TensorMap (&maps_)[kTensors];
  int wanted_;
  Share share_;
  int next_token_ = share_.begin;
  bool is_loader_ = warp_row() == 0;
  ptx::RingPosition<kStages> position_;
};

}  // namespace seqkern::cuda::hopper::narrow
