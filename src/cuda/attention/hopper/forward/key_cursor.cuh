// Where a warpgroup stands in the rings of keys and values. A step uses the keys of its own place, and the
// values of the step before.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"

namespace seqkern::cuda::hopper::forward {

// A step is a tile, the same for all warpgroups.
template <class Config>
class TileCursor {
 public:
  static constexpr int kParts = 1;  // Of a step's keys, each with a product of its own.

  __device__ __forceinline__ TileCursor(Storage<Config>& storage, int /*group*/) : storage_(storage) {}

  __device__ __forceinline__ void enter(Work& /*work*/) {}
  __device__ __forceinline__ void await_keys(int /*step*/) { storage_.key_ring.wait_full(position_); }
  __device__ __forceinline__ void await_values() { storage_.value_ring.wait_full(previous_); }

  __device__ __forceinline__ auto keys(int /*part*/, int channel) const {
    return storage_.keys[position_.stage].summing_columns(0, channel);
  }

  __device__ __forceinline__ auto values(int key, int channel) const {
    return storage_.values[previous_.stage].summing_rows(key, channel);
  }

  __device__ __forceinline__ int stage() const { return position_.stage; }

  __device__ __forceinline__ void release_keys(bool /*ends_work*/) { storage_.key_ring.release(position_); }
  __device__ __forceinline__ void release_values(bool /*ends_work*/) {
    storage_.value_ring.release(previous_);
  }

  __device__ __forceinline__ void advance() {
    previous_ = position_;
    position_.advance();
  }

  __device__ __forceinline__ void leave() {}

 private:
  Storage<Config>& storage_;
  ptx::RingPosition<Config::kStages> position_;
  ptx::RingPosition<Config::kStages> previous_;
};

}  // namespace seqkern::cuda::hopper::forward
