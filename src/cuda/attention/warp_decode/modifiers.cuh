// What the band and the options do to a step's scores.
#pragma once

#include <cstdint>

#include "cuda/attention/bias_line.cuh"
#include "cuda/attention/mma/rows.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/attention/warp_decode/shape.cuh"

namespace seqkern::cuda::warp_decode {

template <class Shape, bool kBiased>
class Modifiers {
  using Scores = typename Shape::Scores;

 public:
  __device__ __forceinline__ Modifiers(const mma::ForwardParameters& parameters, const Span& sequence,
                                       const mma::GroupedQueries& rows)
      : rule_(parameters.score_rule), bias_(parameters.problem.distance_bias) {
    const int position = kBiased ? first_position(parameters.problem, sequence) : 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = min(warp_row(row), rows.count - 1);  // Rows past the last see no other key than it.
      const Range visible = sequence.pattern().keys_of(rows.query(own));
      begins_[row] = static_cast<int>(visible.begin);
      ends_[row] = static_cast<int>(visible.end);
      heads_[row] = rows.head(own);
      positions_[row] = rows.query(own) + position;
    }
  }

  // A step ahead. The biases stay as they lay in memory, since to widen them would be to wait for them.
  __device__ __forceinline__ void load(int first_key) {
    if constexpr (kBiased) {
      with_bits_type([&]<class Bits>(Bits) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const BiasLine line(bias_, heads_[row], first_key + Scores::block_column(0) - positions_[row]);
#pragma unroll
          for (int column = 0; column < Scores::kLaneColumns; ++column)
            biases_[row][column] =
                *reinterpret_cast<const Bits*>(line.address(Scores::block_column(column, 0)));
        }
      });
    }
  }

  // Turns products into scores, but for the factor rule.late. Returns a bit for each key that is present
  // although no row sees it.
  __device__ __forceinline__ uint32_t apply(Scores& scores, int first_key, uint32_t present) const {
    if (rule_.cap != 0)
      scores.for_each([&](float& score, int, int) { score = bounded<typename Shape::T>(rule_, score); });
    bool has_infinity = false;
    if constexpr (kBiased) {
      scores.for_each([&](float& score, int row, int column) {
        const float bias = element_of(biases_[row][column], bias_.table.dtype);
        has_infinity |= bias == -INFINITY;
        score = bias == -INFINITY ? bias : fmaf(score, rule_.factor(), bias);  // The product may be NaN.
      });
    } else {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, rule_.factor()); });
    }

    const bool is_partial = has_infinity | (present != Shape::kAllKeys) |
                            (first_key < max(begins_[0], begins_[1])) |
                            (first_key + Shape::kKeys > min(ends_[0], ends_[1]));
    if (!__any_sync(kAllLanes, is_partial)) return 0;
    uint32_t seen = 0;
    scores.for_each([&](float& score, int row, int column) {
      const int own = Scores::block_column(column);
      if ((present >> own & 1) == 0 || first_key + own < begins_[row] || first_key + own >= ends_[row])
        score = -INFINITY;
      seen |= score != -INFINITY ? 1U << own : 0;
    });
    return kBiased ? present & ~__reduce_or_sync(kAllLanes, seen) : 0;
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void with_bits_type(Visit visit) const {
    bias_.table.dtype == DType::kF32 ? visit(uint32_t{}) : visit(uint16_t{});
  }

  const ScoreRule& rule_;
  const DistanceBias& bias_;
  int begins_[2];
  int ends_[2];
  int heads_[2];
  int positions_[2];
  uint32_t biases_[2][Scores::kLaneColumns];
};

}  // namespace seqkern::cuda::warp_decode
