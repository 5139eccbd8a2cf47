// The tile sizes of the forward kernel.
#pragma once

#include "cuda/attention/hopper/features.h"

namespace seqkern::cuda::hopper::forward {

// Fewer queries to a tile, for head size 64 without options.
inline constexpr Features kSmallTiles = 16;
// It counts the rounded weights, for an exact out. A branch between the products would slow them.
inline constexpr Features kExact = 32;

inline constexpr int kGroupRows = 64;
inline constexpr int kWarpRows = 16;
// The tiles in flight do not hide the search for the next work behind one of up to this many steps.
inline constexpr int kShortSteps = 6;

struct Tiling {
  int groups;        // Warpgroups that compute, each on kGroupRows queries.
  int keys;          // Per step.
  int stages;        // Tiles of keys in shared memory, and at least as many of values.
  int query_stages;  // 0 keeps the queries in registers, with one stage on their way there.
  int out_columns;   // How many channels of the result leave through shared memory at a time.
  int mask_bytes;    // The largest element of a mask whose tiles fit shared memory, or 0 for no mask.
  int more_value_stages = 0;
  int value_size = 0;  // Where it is not the head size.
  // The warpgroups then take the same queries, and each computes all their scores but half of their result.
  bool divides_channels = false;

  constexpr int rows() const { return divides_channels ? kGroupRows : groups * kGroupRows; }
};

// Other head sizes have a kernel only for calls without options.
constexpr bool has_all_features(int head_size) {
  return head_size == 64 || head_size == 128 || head_size == 256;
}

// At head size 64 the softmax takes as long as the products, and a third warpgroup fills the gaps.
constexpr Tiling tiling_of(int head_size, Features features) {
  const bool general = has(features, kGeneral);
  const bool scaled = has(features, kChannelScale);
  const int mask_bytes = !has(features, kMask) ? 0 : general ? 4 : 2;
  switch (head_size) {
    case 64:
      if (has(features, kSmallTiles)) return {2, 128, 4, 0, 64, 0};
      // Three warpgroups would spill registers.
      if (!general && has(features, kCap) && mask_bytes > 0) return {2, 128, 4, 0, 64, mask_bytes};
      return general || has(features, kDropout) ? Tiling{3, 64, 4, 2, 64, mask_bytes}
                                                : Tiling{3, 128, mask_bytes > 0 ? 3 : 4, 2, 64, mask_bytes};
    case 96: return {2, 128, 2, 0, 96, 0};
    case 128:
      if (general) return {2, 64, scaled ? 2 : 3, scaled ? 1 : 0, 128, mask_bytes};
      // With the queries in registers, these would spill others.
      if (features == (kCap | kMask | kExact)) return {2, 128, 2, 1, 128, mask_bytes};
      if (has(features, kDropout) || features == (kCap | kExact)) return {2, 128, 2, 2, 128, 0};
      return {2, 128, 2, 0, 128, mask_bytes};
    case 192:
      return has(features, kNarrowValues) ? Tiling{2, 128, 2, 1, 64, 0, 0, 128} : Tiling{2, 96, 2, 1, 64, 0};
    case 512:
    case 576: return {2, 32, 2, 1, 64, 0, 0, 512, true};
    default:
      if (scaled) return {2, 32, 2, 1, 64, 4};
      return mask_bytes > 0 ? Tiling{2, 64, 2, 1, 64, 2} : Tiling{2, 64, 2, 1, 128, 0};
  }
}

}  // namespace seqkern::cuda::hopper::forward
