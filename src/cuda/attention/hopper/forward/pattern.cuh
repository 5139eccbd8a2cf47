// Which scores of a tile are hidden. For each of its rows a thread describes them by one bit per column that
// it holds: bits become predicates several at a time, which is cheaper than a comparison for each score.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/attention/hopper/forward/key_cursor.cuh"

namespace seqkern::cuda::hopper::forward {

// How many of a row's columns before `key` this thread holds, over all steps of the work.
__device__ __forceinline__ int columns_before(int key, const Work& work) {
  const int distance = key - work.first_key - first_column();
  return (distance >> 3) * 2 + min(distance & 7, 2);
}

// The bits, in one step, of that many columns.
template <class Config>
__device__ __forceinline__ uint32_t bits_of_first(int columns, int step) {
  return __funnelshift_lc(~0U, 0, max(columns - step * Config::kColumns, 0));
}

template <int kCount>
__device__ __forceinline__ void hide_all_but(uint32_t visible, int row, float (&scores)[kCount]) {
  static_assert(kCount / 2 <= 32);
#pragma unroll
  for (int bit = 0; bit < kCount / 2; ++bit) {
    float& score = scores[bit / 2 * 4 + 2 * row + bit % 2];
    score = visible & 1U << bit ? score : -INFINITY;
  }
}

// Causal, windows and lengths.
template <class Config>
class Band {
 public:
  __device__ __forceinline__ Band(const Work& work, int query)
      : begin_(columns_before(query + work.first_shift, work)),
        end_{columns_before(min(query + work.last_shift + 1, work.key_count), work),
             columns_before(min(query + work.last_shift + 9, work.key_count), work)} {}

  // While the tile of keys is in shared memory.
  __device__ __forceinline__ void inspect(const KeyCursor<Config>& /*cursor*/) {}

  // Most tiles lie inside the band, and cost one vote.
  __device__ __forceinline__ void hide(float (&scores)[Config::kKeys / 2], int step) const {
    if (!__any_sync(kAllLanes, crosses_edge(step))) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) hide_all_but(bits_inside(row, step), row, scores);
  }

  __device__ __forceinline__ bool crosses_edge(int step) const {
    return step * Config::kColumns < begin(1) || (step + 1) * Config::kColumns > end_[0];
  }

  __device__ __forceinline__ uint32_t bits_inside(int row, int step) const {
    return bits_of_first<Config>(end_[row], step) & ~bits_of_first<Config>(begin(row), step);
  }

 private:
  // The second row's band starts eight keys later, two of which are this thread's.
  __device__ __forceinline__ int begin(int row) const { return begin_ + 2 * row; }

  int begin_;
  int end_[2];
};

// Longformer's ordinary rows. A global token counts where it was gathered, and not in the band.
template <class Config>
class BandAndGlobals {
 public:
  __device__ __forceinline__ BandAndGlobals(const Work& work, int query)
      : band_(work, query),
        gathered_(columns_before(work.first_key_of_band(), work)),
        padding_(work.padding) {}

  __device__ __forceinline__ void inspect(const KeyCursor<Config>& cursor) {
    present_ = cursor.present_keys();
  }

  __device__ __forceinline__ void hide(float (&scores)[Config::kKeys / 2], int step) const {
    const bool hides = band_.crosses_edge(step) || present_ != ~0U || is_padding(0) || is_padding(1);
    if (!__any_sync(kAllLanes, hides)) return;
    const uint32_t gathered = bits_of_first<Config>(gathered_, step);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      hide_all_but(is_padding(row) ? 0 : (gathered | band_.bits_inside(row, step)) & present_, row, scores);
    }
  }

 private:
  __device__ __forceinline__ bool is_padding(int row) const {
    return (padding_ & 1U << (threadIdx.x / kWarpSize % 2 * kWarpRows + first_row_in_warp() + 8 * row)) != 0;
  }

  Band<Config> band_;
  int gathered_;
  uint32_t padding_;  // The word that holds the thread's rows.
  uint32_t present_ = 0;
};

template <class Config>
using Pattern = std::conditional_t<Config::kLongformer, BandAndGlobals<Config>, Band<Config>>;

}  // namespace seqkern::cuda::hopper::forward
