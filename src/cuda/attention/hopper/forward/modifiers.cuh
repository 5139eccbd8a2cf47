// What happens to a tile between the two products, besides the softmax: scale, cap, mask and dropout.
#pragma once

#include "cuda/attention/hopper/forward/mask.cuh"
#include "cuda/attention/hopper/forward/softmax.cuh"
#include "cuda/attention/kept_weights.cuh"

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
    return Config::kDefers || Config::kMayMask || Config::kGeneral ? 1.F
           : Config::kMayCap                                       ? rule_.cap
                                                                   : rule_.late;
  }

  // `note` has the warpgroup's own kinds. The result counts only if Config::kDefers.
  __device__ __forceinline__ Pending apply(float (&scores)[kCount], const Row& row, int first_key,
                                           const StepNote& note) {
    const auto capped = [&](float score) {
      return is_capped() ? bounded<typename Config::Element>(rule_, score) : score;
    };
    Pending pending{is_capped() ? rule_.cap : rule_.early};
    if constexpr (Config::kMayMask && !Config::kGeneral) {
      // In one pass, so that reading the mask hides behind the cap.
      if (note.kinds.has_mixed()) {
        mask_.add_staged(scores, pending.factor, capped);
        return {};
      }
    }
    if (is_capped()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = capped(scores[i]);
    }
    if constexpr (Config::kMayBias) {
      if (Config::kDefers && note.bias.is_straight()) {
        leave_pending(note.bias.line, pending);
      } else if (Config::kDefers || parameters_.additions.bias) {
        add_bias(scores, pending.factor, note.bias);
        pending = {};
      }
    }
    if constexpr (Config::kMayMask) {
      if (Config::kGeneral && note.kinds.has_mixed()) {
        if (parameters_.stages_mask) {
          mask_.add_staged(scores, pending.factor, [](float score) { return score; });
        } else {
          mask_.add_strided(scores, pending.factor, row, first_key);
        }
        return {};
      }
      if constexpr (!Config::kDefers) pending.settle(scores);  // Its factor may have any sign.
      if (note.kinds.hides(0) || note.kinds.hides(1)) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) scores[i] = note.kinds.hides(2 * i / kCount) ? -INFINITY : scores[i];
      }
    } else if constexpr (Config::kGeneral) {
      pending.settle(scores);
    }
    return pending;
  }

 private:
  // From the tile's first score to the thread's.
  __device__ __forceinline__ static int first_step() {
    const unsigned thread = thread_in_branch() - ptx::kWarpgroupThreads;
    return static_cast<int>(thread % 4 * 2 - thread / kWarpSize * kWarpRows - thread % kWarpSize / 4);
  }

  // The loader has divided the slope by the factor.
  __device__ __forceinline__ static void leave_pending(BiasTable::Line line, Pending& pending) {
    const float slope = line.slope * pending.factor;
    pending.offsets[0] = fmaf(slope, first_step(), line.start);
    pending.offsets[1] = fmaf(slope, -8, pending.offsets[0]);
    pending.slope = line.slope;
  }

  // The second row's biases are those of the first, eight keys earlier.
  __device__ __forceinline__ void add_bias(float (&scores)[kCount], float factor,
                                           const TileBias& bias) const {
    const float2* pairs = bias.pairs_from(parameters_.additions.bias, first_step());
    float2 earlier = __ldg(pairs - 8);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = __ldg(pairs + column_of(i));
      scores[i] = fmaf(scores[i], factor, pair.x);
      scores[i + 1] = fmaf(scores[i + 1], factor, pair.y);
      scores[i + 2] = fmaf(scores[i + 2], factor, earlier.x);
      scores[i + 3] = fmaf(scores[i + 3], factor, earlier.y);
      earlier = pair;
    }
  }

  __device__ __forceinline__ bool is_capped() const {
    return Config::kMayCap && (!Config::kGeneral || rule_.cap != 0);
  }

  const Parameters& parameters_;
  MaskReader<Config> mask_;
  ScoreRule rule_;
};

template <class Config>
class DroppedWeights {
 public:
  static constexpr int kCount = Config::kKeys / 2;

  __device__ __forceinline__ explicit DroppedWeights(const Parameters& parameters)
      : problem_(parameters.problem),
        rule_(Config::kMayDrop && problem_.has_dropout ? problem_.dropout : Dropout{}) {
    // The generator's keys then stay in uniform registers.
    rule_.numbers.seed = __shfl_sync(kAllLanes, rule_.numbers.seed, 0);
    rule_.numbers.offset = __shfl_sync(kAllLanes, rule_.numbers.offset, 0);
    rule_.rate = __shfl_sync(kAllLanes, rule_.rate, 0);
  }

  __device__ __forceinline__ float kept_scale() const {
    return Config::kMayDrop ? cuda::kept_scale(problem_) : 1;
  }

  // Needs no scores, so it can run while they are being computed. kept(rule, key) draws a strip of keys.
  template <class Kept>
  __device__ __forceinline__ void draw(Kept kept) {
    if (!is_active()) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) kept_[strip] = kept(rule_, strip * kStripKeys);
  }

  __device__ __forceinline__ void apply(float (&weights)[kCount], RoundedSums& rounded) const {
    if (is_active()) rounded.drop_all_but(kept_, weights);
  }

 private:
  static constexpr int kStripKeys = 64;
  static constexpr int kStrips = (Config::kKeys + kStripKeys - 1) / kStripKeys;

  __device__ __forceinline__ bool is_active() const {
    return Config::kMayDrop && (!Config::kGeneral || rule_.rate != 0);
  }

  const AttentionProblem& problem_;
  WeightDropout rule_;
  uint32_t kept_[kStrips] = {};
};

}  // namespace seqkern::cuda::hopper::forward
