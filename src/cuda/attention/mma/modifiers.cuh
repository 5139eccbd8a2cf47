// What the options do to a tile of scores. Each is a branch per tile, which the plain case steps over.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/mma/walks.cuh"
#include "cuda/pairs.cuh"
#include "cuda/tile/fragments.cuh"

namespace seqkern::cuda::mma {

// Calls apply(score, value). Beyond the last row or column it reads that one, so that loads need no branch.
template <class Mask, class Shape, class Scores, class Walk, class Apply>
__device__ __forceinline__ void for_each_mask_value(Scores& scores, const Walk& walk, int first_column,
                                                    Apply apply) {
  const unsigned thread = thread_in_branch();
  using Step = std::conditional_t<Shape::kStrided, int64_t, int>;
  const auto step = static_cast<Step>(walk.mask_stride() * sizeof(Mask));
  const char* rows[Scores::kLaneRows];
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    rows[row] = static_cast<const char*>(walk.inputs.mask.data) +
                walk.mask_offset(Scores::block_row(row, thread)) * sizeof(Mask);
  }
  scores.for_each([&](float& score, int row, int column) {
    const int inside = min(first_column + Scores::block_column(column, thread), walk.end - 1);
    const auto* value = reinterpret_cast<const Mask*>(
        rows[row] + int64_t{sizeof(Mask) == 1 ? walk.mask_column(inside) : inside} * step);
    // These start early, perhaps while their mask is still being written.
    apply(score, Shape::kPass == Pass::kDecode || Shape::kHasBytes ? *value : __ldg(value));
  });
}

template <class Shape, class Scores, class Walk>
__device__ __forceinline__ void apply_mask(Scores& scores, float factor, const Walk& walk, int first_column) {
  using T = typename Shape::T;
  const DType dtype = walk.inputs.mask.dtype;
  if (dtype == DType::kBool) {
    for_each_mask_value<uint8_t, Shape>(scores, walk, first_column, [&](float& score, uint8_t visible) {
      score = visible ? score * factor : -INFINITY;
    });
  } else if (dtype == DType::kF32) {
    for_each_mask_value<float, Shape>(scores, walk, first_column,
                                      [&](float& score, float bias) { score = fmaf(score, factor, bias); });
  } else if constexpr (sizeof(T) == 2 || Shape::kStrided) {
    const bool is_f16 =
        Shape::kStrided || Shape::kHasBytes ? dtype == DType::kF16 : std::is_same_v<T, Float16>;
    for_each_mask_value<uint16_t, Shape>(scores, walk, first_column, [&](float& score, uint16_t bits) {
      score = fmaf(score, factor, is_f16 ? unpack<Float16>(bits).x : unpack<BFloat16>(bits).x);
    });
  }
}

template <class Shape, class Scores, class Walk>
__device__ __forceinline__ void add_bias(Scores& scores, float factor, const Walk& walk, int first_column) {
  const unsigned thread = thread_in_branch();
  const auto step_of = [](int column) { return Walk::kBiasStep * Scores::block_column(column, 0); };
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    const BiasLine line =
        walk.bias_line(Scores::block_row(row, thread), first_column + Scores::block_column(0, thread));
    const auto add = [&](auto bias_of) {
#pragma unroll
      for (int column = 0; column < Scores::kLaneColumns; ++column)
        scores.at(row, column) = fmaf(scores.at(row, column), factor, bias_of(column));
    };
    if (__all_sync(kAllLanes, line.is_flat_to(step_of(Scores::kLaneColumns - 1)))) {
      add([bias = line.at(0)](int) { return bias; });
    } else {
      add([&](int column) { return line.at(step_of(column)); });
    }
  }
}

template <class Scores, class Walk>
__device__ __forceinline__ void hide_invisible(Scores& scores, const Walk& walk, int first_column) {
  const unsigned thread = thread_in_branch();
  const int lane_column = first_column + Scores::block_column(0, thread);
  const uint64_t hidden = walk.hidden_columns(first_column) >> Scores::block_column(0, thread);
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    const Range visible = walk.visible(Scores::block_row(row, thread), first_column);
    const int begin = static_cast<int>(visible.begin) - lane_column;
    const int end = static_cast<int>(visible.end) - lane_column;
#pragma unroll
    for (int column = 0; column < Scores::kLaneColumns; ++column) {
      const int step = Scores::block_column(column, 0);
      if (step < begin || step >= end || (hidden >> step & 1)) scores.at(row, column) = -INFINITY;
    }
  }
}

// Turns products into scores, but for the factor score_rule.late. A cap calls on_cap(tanh, row, column).
template <class Shape, class Scores, class Walk, class OnCap>
__device__ __forceinline__ void modify(Scores& scores, const ScoreRule& score_rule, const Walk& walk,
                                       int first_column, OnCap on_cap) {
  if (score_rule.modifies) {
    float factor = score_rule.factor();  // That the scores still lack.
    if constexpr (Walk::kHasModifiers) {
      if (score_rule.cap != 0) {
        scores.for_each([&](float& score, int row, int column) {
          score = bounded<typename Shape::T>(score_rule, score);
          on_cap(score, row, column);
        });
      }
      if (!Shape::kIsLean && walk.inputs.distance_bias) {
        add_bias<Shape>(scores, factor, walk, first_column);
        factor = 1;
      }
      if (walk.needs_mask()) {
        apply_mask<Shape>(scores, factor, walk, first_column);
        factor = 1;
      }
    }
    if (factor != 1) scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, factor); });
  }
  if (walk.is_partial(first_column)) hide_invisible(scores, walk, first_column);
}

// Which of a lane's weights dropout keeps.
template <class Scores>
class KeptWeights {
 public:
  template <class Walk>
  __device__ __forceinline__ void draw(const Walk& walk, int first_column) {
    static_assert(Scores::kLaneColumns <= 16);
    const WeightDropout rule(walk.inputs.dropout);
    if (!rule.active()) return;
    const unsigned thread = thread_in_branch();
#pragma unroll
    for (int m = 0; m < Scores::kLaneRows / 2; ++m)
      dropped_[m] = ~walk.kept(rule, Scores::block_row(2 * m, thread), first_column);
  }

  // True for all until they are drawn.
  __device__ __forceinline__ bool operator()(int row, int column) const {
    return (dropped_[row / 2] >> (column / 2 * 4 + row % 2 * 2 + column % 2) & 1) == 0;
  }

 private:
  uint32_t dropped_[Scores::kLaneRows / 2] = {};
};

}  // namespace seqkern::cuda::mma
