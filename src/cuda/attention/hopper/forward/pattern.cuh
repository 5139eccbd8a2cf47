// Which scores of a tile are hidden. For each of its rows a thread describes them by one bit per column that
// it holds: bits become predicates several at a time, which is cheaper than a comparison for each score.
#pragma once

#include <cmath>

#include "cuda/attention/hopper/forward/key_cursor.cuh"
#include "cuda/attention/hopper/forward/softmax.cuh"
#include "cuda/attention/kept_weights.cuh"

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
class BandPattern {
 public:
  __device__ __forceinline__ BandPattern(const Work& work, int query)
      : begin_(columns_before(query + work.first_shift, work)),
        end_{columns_before(min(query + work.last_shift + 1, work.key_count), work),
             columns_before(min(query + work.last_shift + 9, work.key_count), work)} {}

  // While the tile of keys is in shared memory.
  __device__ __forceinline__ void inspect(const Storage<Config>& /*storage*/,
                                          const TileCursor<Config>& /*cursor*/) {}

  // For a work's first step.
  __device__ __forceinline__ void start(OnlineSoftmax& softmax, float (&scores)[Config::kKeys / 2],
                                        const Work& /*work*/, int place) const {
    hide(scores, place);
    softmax.start(scores);
  }

  // Which weights dropout keeps, of the strip that starts at a key.
  __device__ __forceinline__ static uint32_t kept(const Parameters& parameters, const WeightDropout& rule,
                                                  const Work& work, const Row& row, int first_key) {
    return kept_of_strip<lesser(Config::kKeys, 64), Config::kHeadSize <= 128>(rule, [&](int r) {
      return parameters.problem.dropout_index(row.item, row.head, row.query + 8 * r) +
             (first_key - work.keys.shift);
    });
  }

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

}  // namespace seqkern::cuda::hopper::forward
