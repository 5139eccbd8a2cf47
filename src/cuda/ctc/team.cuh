// The threads that share a row: a few lanes of a warp, or a whole block.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/launch.cuh"

namespace seqkern::cuda {

// Every thread of the block takes part in each collective, and all members get their team's result.
class Team {
 public:
  // The threads of a block with several teams. It is small, as its registers stay taken until all have ended.
  static constexpr int kSharedBlock = 64;
  static constexpr int kLargest = 1024;

  // A team in which each member has `share` of `elements`, or as near to that as teams go.
  static int size_for(int64_t elements, int share, int largest = kLargest) {
    const auto wanted = static_cast<unsigned>(clamped(ceil_div(elements, share), 1, largest));
    return static_cast<int>(wanted <= kWarpSize ? std::bit_ceil(wanted) : round_up(wanted, kWarpSize));
  }

  static Grid grid(int64_t rows, int size) {
    return size > kWarpSize ? Grid{rows, size} : Grid{ceil_div(rows, kSharedBlock / size), kSharedBlock};
  }

  __device__ explicit Team(int threads) : size(threads), member(threadIdx.x), row(blockIdx.x) {
    if (is_block()) return;
    row = (row * kSharedBlock + member) >> (__ffs(size) - 1);
    member &= size - 1;
  }

  __device__ void sync() const { is_block() ? __syncthreads() : __syncwarp(); }

  // `combine` is commutative. The order of its calls follows from the team's size alone.
  template <class T, class Combine>
  __device__ T reduce(T value, T neutral, Combine combine) const {
    value = reduce_lanes(value, combine);
    if (!is_block()) return value;
    __shared__ T of_warps[kWarpSize];
    const int lane = member % kWarpSize;
    if (lane == 0) of_warps[member / kWarpSize] = value;
    __syncthreads();
    value = lane * kWarpSize < size ? of_warps[lane] : neutral;
    __syncthreads();
    return reduce_lanes(value, combine);
  }

  template <class T>
  __device__ T sum(T value) const {
    return reduce(value, T{}, [](T a, T b) { return a + b; });
  }

  // Ignores NaN.
  __device__ float maximum(float value) const {
    return reduce(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  }

  // For a team that is a block: how many members before this one have the flag, and how many in all.
  struct Ranking {
    int rank;
    int total;
  };
  __device__ Ranking rank(bool flag) const {
    __shared__ int of_warps[kWarpSize];
    const int lane = member % kWarpSize;
    const unsigned flags = __ballot_sync(kAllLanes, flag);
    if (lane == 0) of_warps[member / kWarpSize] = __popc(flags);
    __syncthreads();
    const int before = __reduce_add_sync(kAllLanes, lane < member / kWarpSize ? of_warps[lane] : 0);
    return {before + __popc(flags & ((1U << lane) - 1)), __syncthreads_count(flag)};
  }

  int size;
  int member;
  int64_t row;  // May be past the last one.

 private:
  __device__ bool is_block() const { return size > kWarpSize; }

  template <class T>
  __device__ static T exchange(T value, int distance) {
    if constexpr (std::is_same_v<T, float2>) {
      return {exchange(value.x, distance), exchange(value.y, distance)};
    } else {
      return __shfl_xor_sync(kAllLanes, value, distance);
    }
  }

  template <class T, class Combine>
  __device__ T reduce_lanes(T value, Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < size) value = combine(value, exchange(value, distance));
    }
    return value;
  }
};

// A row's place in a (frame, item) tensor. One past the last row is a frame that no item has.
struct FrameOfItem {
  int64_t frame;
  int64_t item;

  __device__ FrameOfItem(int64_t row, int64_t batch) : frame(row / batch), item(row - frame * batch) {}
};

}  // namespace seqkern::cuda
