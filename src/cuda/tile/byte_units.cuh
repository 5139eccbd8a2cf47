// Products with 8-bit keys and values are in f16 for bf16 queries too, since bytes widen to it in a third of
// the time. Its range is made up for by a unit for each row of the queries, and one for each row of weights.
#pragma once

#include <cstdint>

#include "cuda/lanes.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda {

// A power of two that brings a row's largest magnitude to 2^14. Only elements under 2^-31 of it lose bits.
class QueryUnit {
 public:
  __device__ __forceinline__ explicit QueryUnit(float largest) {
    exponent_ = (__float_as_uint(fmaxf(largest, 0x1p-100F)) >> 23) - 14;
  }

  __device__ __forceinline__ float value() const { return __uint_as_float(exponent_ << 23); }

  // As a pair of f16.
  __device__ __forceinline__ uint32_t in_units(float first, float second) const {
    const float inverse = __uint_as_float((254 - exponent_) << 23);
    return pack<Float16>(first * inverse, second * inverse);
  }

 private:
  uint32_t exponent_;
};

// The weights times their values' scales, and the weighted values, count in these.
template <class Scores>
class WeightUnits {
 public:
  // For the softmax: to rescale a unit is to rescale all that counts in it.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) visit(units_[row], row, 0);
  }

  // Divides the weights by their units, which it raises first if a quotient would not fit f16.
  template <class Result>
  __device__ __forceinline__ void admit(Scores& weights, Result& result) {
    float needed[kRows] = {};
    weights.for_each([&](float& weight, int row, int column) {
      needed[row] = fmaxf(column == 0 ? kLeast * kLargestQuotient : needed[row], fabsf(weight));
    });
    bool passed = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) passed |= needed[row] / kLargestQuotient > units_[row];
    if (__any_sync(kAllLanes, passed)) {
      float decay[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float least = maximum_over_lanes(needed[row], Scores::kLanesPerRow) / kLargestQuotient;
        const bool moves = least > units_[row];
        decay[row] = moves ? __fdividef(units_[row], least * kSlack) : 1;
        if (moves) units_[row] = least * kSlack;
      }
      result.for_each([&](float& value, int row, int) { value *= decay[row]; });
    }
    float inverses[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) inverses[row] = __fdividef(1, units_[row]);
    weights.for_each([&](float& weight, int row, int) { weight *= inverses[row]; });
  }

  __device__ __forceinline__ float operator[](int row) const { return units_[row]; }

 private:
  static constexpr int kRows = Scores::kLaneRows;
  static constexpr float kLargestQuotient = 0x1p15F;
  static constexpr float kSlack = 16;  // So that few tiles raise a unit again.
  static constexpr float kLeast = 0x1p-126F;

  float units_[kRows] = {};
};

}  // namespace seqkern::cuda
