// From a step's products to its weights, and from their gradients to those of the scores.
#pragma once

#include <type_traits>

#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/hopper/backward/dropout.cuh"
#include "cuda/attention/hopper/backward/mask.cuh"
#include "cuda/attention/query_terms.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::backward {

// Zeroes each value whose bit is not set.
__device__ __forceinline__ void keep_only(uint32_t bits, StepPairs& pairs) {
#pragma unroll
  for (int i = 0; i < kStepScores; ++i) {
    if ((bits >> i & 1) == 0) pairs[i / 2] &= i % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
  }
}

template <class Config>
class Scores {
 public:
  // Does all that needs no products, while they are being computed.
  __device__ __forceinline__ Scores(const Arguments& arguments, const Storage<Config>& shared,
                                    const WarpStep& at, bool has_shifts, MaskReader<Config>& mask, int stage)
      : arguments_(arguments), shared_(shared), at_(at), has_shifts_(has_shifts) {
    if (kFindsVisibleAhead && at.is_partial) visible_ = at.visible_values();
    if (has_dropout()) drawn_ = Config::Walk::draw(arguments, shared.dropout, at);
    if constexpr (Config::kHasNotes) {
      mask.read(at, shared.notes.of_steps[stage], has_shifts, offsets_);
    } else {
      const QueryValues lse(at.statistics.log_sum);
#pragma unroll
      for (int i = 0; i < kStepScores; ++i) offsets_[i] = -lse[i];
    }
    factor_ = Config::kScalesChannels ? shared.product_factor : arguments.product_factor;
  }

  // Gives the weights after dropout, but for the factor of the kept ones, which dV takes at the end.
  __device__ __forceinline__ void weigh(StepValues& products, StepPairs& weights) {
    float cap = arguments_.score_rule.cap * kLog2e;
    if (has_shifts_) shift(products, cap);
    if (is_capped()) {
      weigh_with(weights, [&](int i) {
        const float ratio = tanh_for<BFloat16>(products[i] * factor_);
        return Weight{fast_exp2(fmaf(ratio, cap, offsets_[i])), fmaf(-ratio, ratio, 1)};
      });
    } else {
      weigh_with(weights, [&](int i) {
        return Weight{fast_exp2(fmaf(products[i], factor_, offsets_[i])), 1};
      });
    }
    if (has_dropout()) drop(drawn_, weights);
    if constexpr (kReadsDeltaAhead) delta_ = QueryValues(at_.statistics.delta);
    if (!kFindsVisibleAhead && at_.is_partial) visible_ = at_.visible_values();
    if (at_.is_partial) keep_only(visible_, weights);
  }

  // dS = slope (dP - delta).
  __device__ __forceinline__ void differentiate(const StepPairs& weights, const StepValues& dweights,
                                                StepPairs& dscores) const {
    const auto differentiate_with = [&](float factor, auto dweights_of) {
      const QueryValues delta = kReadsDeltaAhead ? delta_ : QueryValues(at_.statistics.delta);
#pragma unroll
      for (int i = 0; i < kStepScores; i += 2) {
        const float2 slope = slopes_of(i / 2, weights);
        const float2 pair = dweights_of(weights[i / 2], float2{dweights[i], dweights[i + 1]});
        dscores[i / 2] =
            pack<T>(slope.x * fmaf(pair.x, factor, -delta[i]), slope.y * fmaf(pair.y, factor, -delta[i + 1]));
      }
    };
    if (has_dropout()) {
      differentiate_with(shared_.kept_scale,
                         [](uint32_t kept, float2 pair) { return where_kept<T>(kept, pair); });
    } else {
      differentiate_with(1, [](uint32_t, float2 pair) { return pair; });
    }
    if (!kSlopesAreWeights && at_.is_partial) keep_only(visible_, dscores);
  }

 private:
  using T = typename Config::T;
  // What is done ahead hides behind a product, but takes registers meanwhile.
  static constexpr bool kFindsVisibleAhead =
      Config::kHasSpareRegisters || !(Config::kHasNotes || Config::kMayDrop);
  static constexpr bool kReadsDeltaAhead =
      Config::kHasSpareRegisters || !(Config::kMayCap || Config::kMayDrop);
  // Short of registers, slopes are rounded: without a cap or dropout they are then dV's own weights.
  static constexpr bool kSlopesAreWeights =
      !Config::kHasSpareRegisters && !Config::kMayCap && !Config::kMayDrop;

  struct Weight {
    float value;
    float cap_derivative;
  };

  __device__ __forceinline__ bool is_capped() const {
    return Config::kMayCap && (!Config::kIsGeneral || arguments_.score_rule.cap != 0);
  }
  __device__ __forceinline__ bool has_dropout() const {
    return Config::kMayDrop && (!Config::kIsGeneral || arguments_.problem.has_dropout);
  }

  // Rounds each score as the forward did before it subtracts anything, and leaves the exponent where `weigh`
  // looks for it: there are no registers for another way.
  __device__ __forceinline__ void shift(StepValues& products, float& cap) {
    const ScoreRule& score_rule = arguments_.score_rule;
    const int column = thread_in_branch() % 4 * 2;
    const volatile float* shifts = at_.shifts(arguments_) + column;
    const volatile float* log_sums = at_.statistics.log_sum + column;
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      const float ratio = is_capped() ? tanh_for<BFloat16>(products[i] * factor_) : products[i];
      const float score = fmaf(ratio, score_rule.factor(), Config::kHasNotes ? offsets_[i] : 0);
      // Volatile loads wait for their turn, and so take no registers before it.
      const float exponent = (score - shifts[column_of(i)]) * (score_rule.late * kLog2e);
      if constexpr (Config::kHasNotes) {
        offsets_[i] = not_positive(exponent - log_sums[column_of(i)]);
      } else {
        products[i] = exponent > -offsets_[i] ? -offsets_[i] : exponent;
      }
    }
    cap = 0;
    if (!is_capped()) factor_ = Config::kHasNotes ? 0 : 1;
  }

  template <class WeightOf>
  __device__ __forceinline__ void weigh_with(StepPairs& weights, WeightOf weight_of) {
#pragma unroll
    for (int i = 0; i < kStepScores / 2; ++i) {
      const Weight first = weight_of(2 * i);
      const Weight second = weight_of(2 * i + 1);
      const float2 slopes{first.value * first.cap_derivative, second.value * second.cap_derivative};
      weights[i] = pack<T>(first.value, second.value);
      if constexpr (Config::kHasSpareRegisters) {
        slopes_[i] = slopes;
      } else {
        slopes_[i] = pack<T>(slopes.x, slopes.y);
      }
    }
  }

  __device__ __forceinline__ float2 slopes_of(int pair, const StepPairs& weights) const {
    if constexpr (Config::kHasSpareRegisters) {
      return slopes_[pair];
    } else {
      return unpack<T>(kSlopesAreWeights ? weights[pair] : slopes_[pair]);
    }
  }

  const Arguments& arguments_;
  const Storage<Config>& shared_;
  const WarpStep& at_;
  bool has_shifts_;
  uint32_t visible_ = ~0U;
  uint32_t drawn_ = ~0U;
  float factor_;
  QueryValues delta_;
  StepValues offsets_;  // What the mask and the lse add to the exponents of the weights.
  // A weight before dropout, times the derivative of the cap.
  std::conditional_t<Config::kHasSpareRegisters, float2, uint32_t> slopes_[kStepScores / 2];
};

}  // namespace seqkern::cuda::hopper::backward
