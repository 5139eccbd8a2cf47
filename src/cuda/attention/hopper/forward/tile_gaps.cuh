// The rows of a tile that may hold NaN, which a weight of zero would not remove. A loading warp clears them.
#pragma once

#include "cuda/attention/hopper/forward/storage.cuh"
#include "cuda/attention/key_gaps.h"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class TileGaps {
 public:
  __device__ __forceinline__ explicit TileGaps(Storage<Config>& storage, int loader = 0)
      : arrival_(storage.unfinished[loader]) {}

  // A look at all of a work's keys spares one at each tile, which would take the softmax's turns to issue.
  __device__ __forceinline__ static bool has_bit_near(const uint32_t* bits, int begin, int end) {
    uint32_t found = 0;
#pragma unroll 1
    for (int word = max(begin, 0) / 32 + threadIdx.x % kWarpSize; word * 32 < end; word += kWarpSize)
      found |= bits[word];
    return __any_sync(kAllLanes, found != 0);
  }

  // Tells whether any row of the tile is_gap(row).
  template <class IsGap>
  __device__ __forceinline__ bool find(IsGap is_gap) {
    own_ = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) own_ |= uint32_t{is_gap(row_in(pass))} << pass;
    return __any_sync(kAllLanes, own_ != 0);
  }

  // The same for the keys outside a work's band, and those that are `spoiled` unless that is null.
  __device__ __forceinline__ bool find_among(const AttentionInputs& inputs, const Work& work, int first_key,
                                             const uint32_t* spoiled = nullptr) {
    const auto loaded = static_cast<int>(inputs.k_len);
    if (!spoiled && first_key >= work.first_shift && min(first_key + Config::kKeys, loaded) <= work.key_count)
      return false;
    const Gaps gaps{static_cast<uint32_t>(max(work.first_shift - work.keys.shift, 0)), spoiled};
    return find([&](int row) {
      const int key = first_key + row;
      return key < loaded && !gaps.spare(key - work.keys.shift, key < work.key_count);
    });
  }

  __device__ __forceinline__ bool found_only_gaps() const {
    return __all_sync(kAllLanes, own_ == (1U << kPasses) - 1);
  }

  // start(barrier) has the tile fetched. It is ready for the tensor cores when this returns.
  template <class Tile, class Start>
  __device__ __forceinline__ void load(Tile& tile, Start start) {
    start(arrival_);
    arrival_.wait(parity_);
    parity_ ^= 1;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      if (own_ >> pass & 1) tile.clear_row(row_in(pass));
    }
    ptx::fence_async_shared();
    __syncwarp();
  }

  // From one of hopper/sources.cuh.
  template <class Tile, class Source>
  __device__ __forceinline__ void fetch(Tile& tile, const ptx::TensorMap& map, const Source& source,
                                        ptx::Mbarrier& full, bool has_gaps) {
    if (!has_gaps) return source.start(tile, map, full);
    load(tile, [&](ptx::Mbarrier& arrival) { source.start(tile, map, arrival); });
    if (ptx::elect_one()) full.arrive();
  }

 private:
  static constexpr int kPasses = Config::kKeys / kWarpSize;

  __device__ __forceinline__ static int row_in(int pass) {
    return pass * kWarpSize + threadIdx.x % kWarpSize;
  }

  ptx::Mbarrier& arrival_;
  uint32_t parity_ = 0;
  uint32_t own_ = 0;  // A bit for each of the lane's rows.
};

}  // namespace seqkern::cuda::hopper::forward
