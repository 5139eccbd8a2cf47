// What happens to a tile between the two products, besides the softmax: scale, cap, mask and dropout.
#pragma once

#include "cuda/attention/hopper/forward/mask.cuh"
#include "cuda/attention/hopper/forward/softmax.cuh"

namespace seqkern::cuda::hopper::forward {

template <class Config>
class ScoreModifiers {
 public:
  static constexpr int kCount = Config::kKeys / 2;

  __device__ __forceinline__ ScoreModifiers(const Parameters& parameters, Storage<Config>& storage, int group)
      : parameters_(parameters), mask_(parameters, storage, group), rule_(parameters.score_rule) {
    if constexpr (Config::kChannelScale) rule_ = rule_.times(storage.channel_scales.largest);
  }

  // What the scores must still be multiplied by after `apply`. The softmax does it for free.
  __device__ __forceinline__ float unit() const {
    return Config::kMayMask || Config::kGeneral ? 1.F : Config::kMayCap ? rule_.cap : rule_.late;
  }

  __device__ __forceinline__ void apply(float (&scores)[kCount], const Row& row, int first_key) {
    if (is_capped()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = bounded<typename Config::Element>(rule_, scores[i]);
    }
    if constexpr (Config::kMayMask) {
      if (!Config::kGeneral || parameters_.stages_mask) return mask_.add_staged(scores, factor());
      if (parameters_.problem.mask) return mask_.add_strided(scores, factor(), row, first_key);
    }
    if constexpr (Config::kGeneral) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], factor());
    }
  }

 private:
  __device__ __forceinline__ bool is_capped() const {
    return Config::kMayCap && (!Config::kGeneral || rule_.cap != 0);
  }
  __device__ __forceinline__ float factor() const { return is_capped() ? rule_.cap : rule_.early; }

  const Parameters& parameters_;
  MaskReader<Config> mask_;
  ScoreRule rule_;
};

template <class Config>
class WeightDropout {
 public:
  static constexpr int kCount = Config::kKeys / 2;
  static_assert(!Config::kGeneral || kCount <= 32, "one register holds a thread's decisions");

  __device__ __forceinline__ explicit WeightDropout(const Parameters& parameters)
      : rule_(Config::kGeneral && parameters.problem.has_dropout ? parameters.problem.dropout : Dropout{}) {}

  __device__ __forceinline__ float kept_scale() const {
    return is_active() ? (rule_.p < 1 ? 1 / (1 - rule_.p) : 0) : 1;
  }

  // Needs no scores, so it can run while they are being computed.
  template <class Kept>
  __device__ __forceinline__ void draw(Kept kept) {
    if (is_active()) kept_ = kept(rule_);
  }

  __device__ __forceinline__ void apply(float (&weights)[kCount], RoundedSums& rounded) const {
    if constexpr (Config::kGeneral) {
      if (is_active()) rounded.drop_all_but(kept_, weights);
    }
  }

 private:
  __device__ __forceinline__ bool is_active() const { return Config::kGeneral && rule_.active(); }

  DropoutRule rule_;
  uint32_t kept_ = 0;
};

}  // namespace seqkern::cuda::hopper::forward
