// One variant of the forward kernel as compile-time constants.
#pragma once

#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/hopper/forward/tiling.h"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::forward {

template <class T, int kHead, Variant kVariant, bool kMayBeExact>
struct Config {
  using Element = T;
  static constexpr Tiling kTiling = tiling_of(kHead, kVariant);

  static constexpr int kHeadSize = kHead;
  static constexpr int kGroups = kTiling.groups;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kKeys = kTiling.keys;
  static constexpr int kColumns = kKeys / 4;  // Of each of its two rows, that a thread holds.
  static constexpr int kStages = kTiling.stages;
  static constexpr bool kQueriesInRegisters = kTiling.query_stages == 0;
  static constexpr int kQueryStages = kQueriesInRegisters ? 1 : kTiling.query_stages;
  static constexpr int kOutColumns = kTiling.out_columns;
  static constexpr int kMaskBytes = kTiling.mask_bytes;

  // Whether it counts the rounded weights, for an exact out. A branch between the products would slow them.
  static constexpr bool kExact = kMayBeExact;
  static constexpr bool kGeneral = is_general(kVariant);
  // The product with the values counts them, by columns of ones. The general variants have no room for those.
  static constexpr bool kCountsByOnes = kExact && !kGeneral;
  static constexpr bool kLongformer = is_longformer(kVariant);
  // Larger heads lack the shared memory to hold two tiles of keys while more arrive.
  static constexpr bool kStaggered = kVariant == Variant::kLongformer && kHead == 64;
  // Values are released a step later than keys. Without this stage, each work would begin by waiting for
  // them.
  static constexpr int kValueStages = kStages + (kStaggered ? 1 : 0);
  static constexpr bool kAlwaysCapped = kVariant == Variant::kCap || kVariant == Variant::kCapAndMask;
  static constexpr bool kAlwaysMasked = kVariant == Variant::kMask || kVariant == Variant::kCapAndMask;
  static constexpr bool kMayMask = kMaskBytes > 0;
  static constexpr bool kChannelScale = kVariant == Variant::kChannelScale;
};

}  // namespace seqkern::cuda::hopper::forward
