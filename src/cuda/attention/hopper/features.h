// The options that a kernel on Hopper is compiled for.
#pragma once

#include <type_traits>

#include "backend/attention_problem.h"

namespace seqkern::cuda::hopper {

using Features = unsigned;

inline constexpr Features kCap = 1;
inline constexpr Features kMask = 2;  // Unless kGeneral, one that the kernel has a quick way to read.
// Dropout and any scale. Such a kernel tests its options at every step; the others always apply theirs.
inline constexpr Features kGeneral = 4;
inline constexpr Features kChannelScale = 8;
inline constexpr Features kAnyOption = kCap | kMask | kGeneral;

constexpr bool has(Features features, Features any) { return (features & any) != 0; }

inline Features features_of(const AttentionInputs& inputs, bool needs_general) {
  if (inputs.channel_scale) return kAnyOption | kChannelScale;
  if (inputs.has_dropout || needs_general) return kAnyOption;
  return (inputs.softcap != 0 ? kCap : 0) | (inputs.mask ? kMask : 0);
}

// Calls visit(std::integral_constant<Features, features>), if they are in the list.
template <Features... kListed, class Visit>
void with_one_of(Features features, Visit visit) {
  ((features == kListed ? visit(std::integral_constant<Features, kListed>{}) : void()), ...);
}

// The list of all that features_of gives.
template <class Visit>
void with_features(Features features, Visit visit) {
  with_one_of<0, kCap, kMask, kCap | kMask, kAnyOption, kAnyOption | kChannelScale>(features, visit);
}

}  // namespace seqkern::cuda::hopper
