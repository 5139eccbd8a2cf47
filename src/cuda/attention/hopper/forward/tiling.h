// The variants of the forward kernel, and the tile sizes of each.
#pragma once

#include <cstdint>

namespace seqkern::cuda::hopper::forward {

// The general variants branch on their options at every step. The others have none to test.
enum class Variant : uint8_t {
  kPlain,
  kSmallPlain,  // The same with fewer queries to a tile, for head size 64 alone.
  kCap,
  kMask,  // For masks that TMA can address.
  kCapAndMask,
  kGeneral,       // Any cap, mask, scalar scale and dropout.
  kChannelScale,  // The same with one scale per channel.
  kLongformer,    // Its ordinary rows.
  kGeneralLongformer,
};

constexpr bool is_general(Variant variant) {
  return variant == Variant::kGeneral || variant == Variant::kChannelScale ||
         variant == Variant::kGeneralLongformer;
}

constexpr bool is_longformer(Variant variant) {
  return variant == Variant::kLongformer || variant == Variant::kGeneralLongformer;
}

inline constexpr int kGroupRows = 64;
inline constexpr int kWarpRows = 16;
// Longformer fills a tile of keys in pieces of this many, each either gathered or from the band.
inline constexpr int kPieceKeys = 64;

struct Tiling {
  int groups;        // Warpgroups that compute, each on kGroupRows queries.
  int keys;          // Per step.
  int stages;        // Tiles of keys in shared memory, and at least as many of values.
  int query_stages;  // 0 keeps the queries in registers, with one stage on their way there.
  int out_columns;   // How many channels of the result leave through shared memory at a time.
  int mask_bytes;    // The largest element of a mask whose tiles fit shared memory, or 0 for no mask.

  constexpr int rows() const { return groups * kGroupRows; }
};

// Head sizes between these have only the plain variant.
constexpr bool has_all_variants(int head_size) {
  return head_size == 64 || head_size == 128 || head_size == 256;
}

// At head size 64 the softmax takes as long as the products, and a third warpgroup fills the gaps.
constexpr Tiling tiling_of(int head_size, Variant variant) {
  const bool masked = variant == Variant::kMask || variant == Variant::kCapAndMask;
  const bool general = is_general(variant);
  const bool scaled = variant == Variant::kChannelScale;
  const int general_mask_bytes = is_longformer(variant) ? 0 : 4;
  switch (head_size) {
    case 64:
      if (variant == Variant::kSmallPlain) return {2, 128, 4, 0, 64, 0};
      if (general) return {3, 64, 4, 2, 64, general_mask_bytes};
      return masked ? Tiling{3, 128, 3, 2, 64, 2} : Tiling{3, 128, 4, 2, 64, 0};
    case 96: return {2, 128, 2, 0, 96, 0};
    case 128:
      if (general) return {2, 64, scaled ? 2 : 3, scaled ? 1 : 0, 128, general_mask_bytes};
      // It has no registers to spare for the queries.
      if (variant == Variant::kLongformer) return {2, 128, 2, 1, 128, 0};
      return {2, 128, 2, 0, 128, masked ? 2 : 0};
    case 192: return {2, 96, 2, 1, 64, 0};
    default:
      if (scaled) return {2, 32, 2, 1, 64, 4};
      return masked || variant == Variant::kGeneral ? Tiling{2, 64, 2, 1, 64, 2}
                                                    : Tiling{2, 64, 2, 1, 128, 0};
  }
}

}  // namespace seqkern::cuda::hopper::forward
