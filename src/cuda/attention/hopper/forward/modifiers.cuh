// What happens to a tile between the two products, besides the softmax: scale, cap, mask and dropout.
#pragma once

#include <cfloat>

#include "cuda/attention/hopper/forward/mask.cuh"
#include "cuda/attention/hopper/forward/softmax.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class ScoreModifiers {
 public:
  static constexpr int kCount = Config::kKeys / 2;

  __device__ __forceinline__ ScoreModifiers(const Parameters& parameters, Storage<Config>& storage, int group)
      : parameters_(parameters), mask_(parameters, storage, group) {
    float scale = parameters.scale;
    if constexpr (Config::kChannelScale) scale = storage.channel_scales.largest;
    factor_ = is_capped() ? parameters.cap : scale;
    if (is_capped()) scale_over_cap_ = fminf(fmaxf(scale / parameters.cap, -FLT_MAX), FLT_MAX);
  }

  // What the scores must still be multiplied by after `apply`. The softmax does it for free.
  __device__ __forceinline__ float unit() const {
    return Config::kMayMask || Config::kGeneral ? 1.F : factor_;
  }

  __device__ __forceinline__ void apply(float (&scores)[kCount], const Row& row, int first_key) {
    if (is_capped()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = tanh_for<typename Config::Element>(scores[i] * scale_over_cap_);
    }
    if constexpr (Config::kMayMask) {
      if (Config::kAlwaysMasked || parameters_.stages_mask) return mask_.add_staged(scores, factor_);
      if (parameters_.problem.mask) return mask_.add_strided(scores, factor_, row, first_key);
    }
    if constexpr (Config::kGeneral) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], factor_);
    }
  }

 private:
  __device__ __forceinline__ bool is_capped() const {
    return Config::kAlwaysCapped || (Config::kGeneral && Config::kMayMask && parameters_.cap != 0);
  }

  const Parameters& parameters_;
  MaskReader<Config> mask_;
  float factor_;
  float scale_over_cap_ = 0;
};

template <class Config>
class WeightDropout {
 public:
  static constexpr int kCount = Config::kKeys / 2;
  static_assert(!Config::kGeneral || !Config::kLongformer || Config::kKeys == kPieceKeys, "no tile is mixed");
  static_assert(!Config::kGeneral || kCount <= 32, "one register holds a thread's decisions");

  __device__ __forceinline__ explicit WeightDropout(const Parameters& parameters)
      : problem_(parameters.problem),
        tokens_(parameters.tokens),
        rule_(Config::kGeneral && problem_.has_dropout ? problem_.dropout : Dropout{}) {}

  __device__ __forceinline__ float kept_scale() const {
    return is_active() ? (rule_.p < 1 ? 1 / (1 - rule_.p) : 0) : 1;
  }

  // Needs no scores, so it can run while they are being computed.
  __device__ __forceinline__ void draw(const Work& work, const Row& row, int first_key) {
    if (!is_active()) return;
    if (Config::kLongformer && first_key < work.first_key_of_band()) {
      draw_for_globals(work, row, first_key - work.first_key);
    } else {
      draw_for_band(row, first_key);
    }
  }

  __device__ __forceinline__ void apply(float (&weights)[kCount], RoundedSums& rounded) const {
    if constexpr (Config::kGeneral) {
      if (is_active()) rounded.drop_all_but(kept_, weights);
    }
  }

 private:
  __device__ __forceinline__ bool is_active() const { return Config::kGeneral && rule_.active(); }

  __device__ __forceinline__ void draw_for_band(const Row& row, int first_key) {
    // Two neighbouring lanes hold the same four keys of the same two rows, and draw for one row each.
    const int lane = threadIdx.x % kWarpSize;
    const uint64_t first = problem_.dropout_index(row.item, row.head, row.query + lane % 2 * 8) + first_key;
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      own |= kept_of_four(rule_, first | column_of(i) | (lane & 2) * 2) << i;
    const uint32_t other = __shfl_xor_sync(kAllLanes, own, 1);
    constexpr uint32_t kFirstTwo = 0x33333333;
    kept_ = lane % 2 == 0 ? (own & kFirstTwo) | (other & kFirstTwo) << 2
                          : (other >> 2 & kFirstTwo) | (own & ~kFirstTwo);
  }

  // Gathered keys are no neighbours, so each weight runs the generator.
  __device__ __forceinline__ void draw_for_globals(const Work& work, const Row& row, int first) {
    const int* positions = tokens_.positions(row.item);
    kept_ = 0;
#pragma unroll 1
    for (int i = 0; i < kCount && first + column_of(i & ~1) < work.globals; ++i) {
      const int key = positions[min(first + first_column() + column_of(i), work.globals - 1)];
      kept_ |= kept_of_one(rule_, problem_.dropout_index(row.item, row.head, row.query + 8 * row_of(i)), key)
               << i;
    }
  }

  const AttentionProblem& problem_;
  const TokenIndex& tokens_;
  DropoutRule rule_;
  uint32_t kept_ = 0;
};

}  // namespace seqkern::cuda::hopper::forward
