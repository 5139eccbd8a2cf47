// How a warp's keys and values reach its tiles. Its lanes gather them: for tiles this small the copy engine
// is no quicker, and it could not serve pages of any size.
#pragma once

#include <cstdint>

#include "cuda/attention/warp_decode/walk.cuh"
#include "cuda/tile/byte_tile.cuh"

namespace seqkern::cuda::warp_decode {

enum Operand : uint8_t { kKeys, kValues };

template <class Shape>
class Stream {
 public:
  using Tile = ByteTile<Shape, Shape::kKeys, Shape::kRowBytes>;

  struct alignas(16) Storage {
    std::byte tiles[kStages][2][Tile::kBytes];
    float scales[kStages][2][Shape::kKeys];  // Of 8-bit rows. That of an absent one is zero.
  };

  __device__ __forceinline__ Stream(Storage& storage, const AttentionInputs& inputs, int head)
      : storage_(storage), inputs_(inputs), head_(head) {}

  __device__ __forceinline__ Tile tile(int stage, Operand operand) const {
    return {storage_.tiles[stage][operand], inputs_.k.dtype};
  }

  __device__ __forceinline__ float* scales(int stage, Operand operand) const {
    return storage_.scales[stage][operand];
  }

  // Each call makes one group of copies.
  __device__ __forceinline__ void fetch(int stage, Operand operand, const Step& step) const {
    if (!step.exists) return ptx::commit_copies();
    __syncwarp();
    const bool is_present = step.present >> lane_index() & 1;
    if constexpr (Shape::kHasBytes) {
      const RowScales& from = operand == kKeys ? inputs_.k_scale : inputs_.v_scale;
      float* own = scales(stage, operand) + lane_index();
      if (from.rows) {
        ptx::copy_async<sizeof(float)>(own, step.address<sizeof(float)>(from.rows, head_), is_present);
      } else {
        *own = is_present ? from.all : 0;
      }
    }
    const ConstHeadsView& view = operand == kKeys ? inputs_.k : inputs_.v;
    const auto channels = static_cast<int>(operand == kKeys ? inputs_.head_dim : inputs_.value_dim);
    const void* const starts[] = {is_present ? step.address<Shape::kElementBytes>(view, head_) : nullptr};
    tile(stage, operand).fetch(starts, channels * Shape::kElementBytes);
  }

  __device__ __forceinline__ static void await_oldest() {
    ptx::wait_for_copies<2 * kStages - 1>();
    __syncwarp();
  }

 private:
  Storage& storage_;
  const AttentionInputs& inputs_;
  int head_;
};

}  // namespace seqkern::cuda::warp_decode
