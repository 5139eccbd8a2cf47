#pragma once

#include "cuda/attention/hopper/forward/pattern.cuh"
#include "cuda/longformer/hopper/staggered_cursor.cuh"

namespace seqkern::cuda::hopper::forward {

// A global token counts where it was gathered, and not in the band.
template <class Config>
class BandAndGlobals {
  static constexpr int kScores = Config::kKeys / 2;

 public:
  __device__ __forceinline__ BandAndGlobals(const LongformerWork& work, int query)
      : band_(work, query),
        gathered_(columns_before(work.first_key_of_band(), work)),
        padding_(work.padding) {}

  template <class Cursor>
  __device__ __forceinline__ void inspect(const Storage<Config>& storage, const Cursor& cursor) {
    if constexpr (kStaggered<Config>) {
      present_ = cursor.present_keys();
    } else {
      present_ = storage.walk.present_keys[cursor.stage()][threadIdx.x % 4];
    }
  }

  // Most documents have a few global tokens. The rest of their piece is then left out of the softmax.
  __device__ __forceinline__ void start(OnlineSoftmax& softmax, float (&scores)[kScores],
                                        const LongformerWork& work, int /*place*/) const {
    if constexpr (kStaggered<Config>) {
      constexpr int kFewKeys = 16;
      constexpr int kGap = (kPieceKeys - kFewKeys) / 2;
      if (work.globals > 0 && work.globals <= kFewKeys) {
        hide(scores, 0);
        float kept[kScores - kGap];
#pragma unroll
        for (int i = 0; i < kScores - kGap; ++i) kept[i] = scores[i < kFewKeys / 2 ? i : i + kGap];
        softmax.start(kept);
#pragma unroll
        for (int i = 0; i < kScores; ++i)
          scores[i] = i < kFewKeys / 2 ? kept[i] : i < kPieceKeys / 2 ? 0 : kept[i - kGap];
        return;
      }
    }
    hide(scores, 0);
    softmax.start(scores);
  }

  // Gathered keys need not be neighbours, but those of a question are, and then share a draw.
  __device__ __forceinline__ static uint32_t kept(const LongformerParameters& parameters,
                                                  const WeightDropout& rule, const LongformerWork& work,
                                                  const Row& row, int first_key) {
    static_assert(!Config::kMayDrop || Config::kKeys == kPieceKeys, "no tile is mixed");
    if (first_key >= work.first_key_of_band()) {
      // The other warpgroups' bands reach further.
      const bool is_outside = first_key + kPieceKeys <= row.query + work.first_shift ||
                              first_key > row.query + 8 + work.last_shift;
      return __all_sync(kAllLanes, is_outside)
                 ? 0
                 : BandPattern<Config>::kept(parameters, rule, work, row, first_key);
    }
    const int* positions = parameters.tokens.positions(row.item);
    const int first = first_key - work.first_key;
    uint32_t bits = 0;
    uint32_t drawn = 0;
    int drawn_key = -1;
#pragma unroll 1
    for (int i = 0; i < kScores && first + column_of(i) < work.globals; i += i % 2 == 0 ? 1 : 3) {
      const int key = positions[min(first + first_column() + column_of(i), work.globals - 1)];
      if ((key & ~15) != drawn_key) {
        drawn_key = key & ~15;
        drawn = kept_of_two_blocks<true>(rule, [&](int r) {
          return parameters.problem.dropout_index(row.item, row.head, row.query + 8 * r) + drawn_key;
        });
      }
      const uint32_t of_rows = drawn >> key % 16;
      bits |= ((of_rows & 1) | (of_rows >> 14 & 4)) << i;
    }
    return bits;
  }

  __device__ __forceinline__ void hide(float (&scores)[kScores], int step) const {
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

  BandPattern<Config> band_;
  int gathered_;
  uint32_t padding_;  // The word that holds the thread's rows.
  uint32_t present_ = 0;
};

}  // namespace seqkern::cuda::hopper::forward
