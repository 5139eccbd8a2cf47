// The options that a kernel on Hopper is compiled for.
#pragma once

#include <type_traits>

#include "backend/attention_problem.h"

namespace seqkern::cuda::hopper {

using Features = unsigned;

inline constexpr Features kCap = 1;
inline constexpr Features kMask = 2;  // Unless kGeneral, one that the kernel has a quick way to read.
// Any options and any scale. Such a kernel tests them at every step; the others always apply theirs.
inline constexpr Features kGeneral = 4;
inline constexpr Features kChannelScale = 8;
// No option, keys of up to 192 channels, and values of up to 128.
inline constexpr Features kNarrowValues = 64;
// Each of these two has a kernel to itself, up to head size 128.
inline constexpr Features kDropout = 128;
inline constexpr Features kBias = 256;
inline constexpr Features kAnyOption = kCap | kMask | kBias | kGeneral;

constexpr bool has(Features features, Features any) { return (features & any) != 0; }

inline Features features_of(const AttentionInputs& inputs, bool needs_general) {
  if (inputs.channel_scale) return kAnyOption | kChannelScale;
  const Features features = (inputs.softcap != 0 ? kCap : 0) | (inputs.mask ? kMask : 0) |
                            (inputs.has_dropout ? kDropout : 0) | (inputs.distance_bias ? kBias : 0);
  const bool has_own_kernel =
      (features == kDropout || features == kBias) && greater(inputs.head_dim, inputs.value_dim) <= 128;
  if (needs_general || (has(features, kDropout | kBias) && !has_own_kernel)) return kAnyOption;
  const bool has_narrow_values = inputs.head_dim > 128 && inputs.head_dim <= 192 && inputs.value_dim <= 128;
  return features == 0 && has_narrow_values && !inputs.store.is_paged() ? kNarrowValues : features;
}

// Calls visit(std::integral_constant<Features, features>), if they are in the list.
template <Features... kListed, class Visit>
void with_one_of(Features features, Visit visit) {
  ((features == kListed ? visit(std::integral_constant<Features, kListed>{}) : void()), ...);
}

// The list of all that features_of gives, but kNarrowValues.
template <int kHeadSize, class Visit>
void with_features(Features features, Visit visit) {
  if constexpr (kHeadSize <= 128) with_one_of<kDropout, kBias>(features, visit);
  with_one_of<0, kCap, kMask, kCap | kMask, kAnyOption, kAnyOption | kChannelScale>(features, visit);
}

}  // namespace seqkern::cuda::hopper
