// A warpgroup's queries, and their product with a tile of keys.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class Queries {
 public:
  __device__ __forceinline__ Queries(Storage<Config>& storage, int group)
      : storage_(storage), group_(group) {}

  // Waits for the next tile of queries.
  __device__ __forceinline__ auto next_work() {
    storage_.query_ring.wait_full(position_);
    auto work = storage_.works[position_.stage];
    work.steps = __shfl_sync(kAllLanes, work.steps, 0);  // Lets the loops run on uniform registers.
    storage_.walk.receive(work, position_.stage, warp_row());
    return work;
  }

  __device__ __forceinline__ void prepare() {
    if constexpr (Config::kChannelScale) scale_channels();
    if constexpr (Config::kQueriesInRegisters) {
#pragma unroll
      for (int channel = 0; channel < Config::kHeadSize; channel += ptx::kWgmmaDepth) {
        tile().read_block(warp_row(), channel, registers_ + channel / 4);
      }
      release();
    }
  }

  // Starts the product.
  template <int kCount, class Cursor>
  __device__ __forceinline__ void multiply(float (&scores)[kCount], const Cursor& cursor) {
    constexpr int kParts = Cursor::kParts;
#pragma unroll
    for (int channel = 0; channel < Config::kHeadSize; channel += ptx::kWgmmaDepth) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        auto& sums = reinterpret_cast<float(&)[kCount / kParts]>(scores[part * kCount / kParts]);
        const auto b = cursor.keys(part, channel);
        if constexpr (Config::kQueriesInRegisters) {
          ptx::wgmma<T>(sums, registers_ + channel / 4, b, channel > 0);
        } else {
          ptx::wgmma<T>(sums, tile().summing_columns(first_row(), channel), b, channel > 0);
        }
        if constexpr (Config::kChannelScale) {
          ptx::wgmma<T>(sums, storage_.query_remainders.summing_columns(first_row(), channel), b, true);
        }
      }
    }
    ptx::wgmma_commit();
  }

  // After the last product has ended.
  __device__ __forceinline__ void finish() {
    if constexpr (!Config::kQueriesInRegisters) release();
  }

 private:
  using T = typename Config::Element;

  __device__ __forceinline__ auto& tile() const { return storage_.queries[position_.stage]; }

  __device__ __forceinline__ int first_row() const {
    return Config::kDividesChannels ? 0 : group_ * kGroupRows;
  }

  __device__ __forceinline__ int warp_row() const {
    return first_row() + threadIdx.x / kWarpSize % 4 * kWarpRows;
  }

  __device__ __forceinline__ void release() {
    storage_.query_ring.release(position_);
    position_.advance();
  }

  // A scaled query has more bits than T. It becomes the sum of two, each multiplied with the keys.
  __device__ __forceinline__ void scale_channels() {
    const int barrier = 1 + Config::kGroups + group_;
    ptx::named_sync(barrier, ptx::kWarpgroupThreads);
#pragma unroll 2
    for (int channel = 0; channel < Config::kHeadSize; channel += ptx::kWgmmaDepth) {
      uint32_t rounded[4];
      uint32_t remainders[4];
      tile().read_block(warp_row(), channel, rounded);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        remainders[i] = storage_.channel_scales.template apply<T>(
            rounded[i], channel + first_column() + column_of(2 * i));
      }
      tile().write_block(warp_row(), channel, rounded);
      storage_.query_remainders.write_block(warp_row(), channel, remainders);
    }
    ptx::fence_async_shared();
    ptx::named_sync(barrier, ptx::kWarpgroupThreads);
  }

  Storage<Config>& storage_;
  int group_;
  ptx::RingPosition<Config::kQueryStages> position_;
  uint32_t registers_[Config::kQueriesInRegisters ? Config::kHeadSize / 4 : 1];
};

}  // namespace seqkern::cuda::hopper::forward
