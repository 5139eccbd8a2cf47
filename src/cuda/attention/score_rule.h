// How all families of kernels get from a product to a weight. They round alike, so that a backward finds the
// weights of its forward however large the scores are.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backend/attention_problem.h"

namespace seqkern::cuda {

// A score is `late` times the product q.k after it has been modified. Without modifiers `late` is the scale,
// which then costs nothing.
struct ScoreRule {
  bool modifies;
  float early;  // What the product is multiplied by first; with a cap, to give the argument of tanh.
  float cap;
  float late;  // Positive.
  // The forward's weights are smaller by this power of two, so that they add up to less than 1, and their sum
  // with the largest values is finite. f16 has neither the range for it nor the need.
  float damping;

  // What the product, or its tanh, is multiplied by as the mask is added, with one rounding.
  SEQKERN_INLINE float factor() const { return cap != 0 ? cap : early; }

  // What turns a product into the argument of tanh, or without a cap into a score in units of log 2.
  SEQKERN_INLINE float product_factor() const {
    return cap != 0 ? early : finite(early * late * std::numbers::log2e_v<float>);
  }

  // For a scale that only the device knows.
  SEQKERN_INLINE ScoreRule times(float scale) const {
    return {true, finite(early * scale), cap, late, damping};
  }

 private:
  SEQKERN_INLINE static float finite(float value) { return fminf(fmaxf(value, -FLT_MAX), FLT_MAX); }
};

// No weight passes this power of two in an online softmax, before damping.
inline constexpr int kWeightSlack = 8;

inline ScoreRule score_rule_of(const AttentionInputs& inputs) {
  const auto scale = static_cast<float>(inputs.scale);
  const uint64_t most_keys = inputs.batch_invariant ? (1 << 29) - 1 : inputs.k_len;
  const auto damping =
      static_cast<float>(inputs.dtype == DType::kF16 ? 0 : kWeightSlack + std::bit_width(most_keys));
  if (inputs.softcap != 0) {
    constexpr double kLargest = FLT_MAX;
    const double early = std::clamp(inputs.scale / inputs.softcap, -kLargest, kLargest);
    return {true, static_cast<float>(early), static_cast<float>(inputs.softcap), 1, damping};
  }
  const bool can_wait =
      !inputs.mask && !inputs.distance_bias && !inputs.has_dropout && scale >= 0x1p-64F && scale <= 0x1p64F;
  return can_wait ? ScoreRule{false, 1, 0, scale, damping} : ScoreRule{true, scale, 0, 1, damping};
}

// The 16-bit kernels take the hardware's tanh, whose error a larger cap would make too large for the type.
inline bool has_quick_cap(const AttentionInputs& inputs) {
  return inputs.dtype == DType::kF32 || inputs.softcap < (inputs.dtype == DType::kF16 ? 128 : 1024);
}

}  // namespace seqkern::cuda
