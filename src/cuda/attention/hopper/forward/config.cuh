// One forward kernel as compile-time constants.
#pragma once

#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/hopper/forward/tiling.h"
#include "cuda/pairs.cuh"

namespace seqkern::cuda::hopper::forward {

// band_walk.cuh says what a Walk is.
template <class T, int kHead, Features kItsFeatures, class ItsWalk>
struct Config {
  using Element = T;
  using Walk = ItsWalk;
  using Parameters = typename Walk::Parameters;
  using Work = typename Walk::Work;
  static constexpr Features kFeatures = kItsFeatures;
  static constexpr Tiling kTiling = Walk::tiling(kHead, kFeatures);

  static constexpr int kHeadSize = kHead;
  static constexpr int kGroups = kTiling.groups;
  static constexpr int kValueSize = kTiling.value_size != 0 ? kTiling.value_size : kHead;
  static constexpr bool kDividesChannels = kTiling.divides_channels;
  static constexpr int kGroupChannels = kDividesChannels ? kValueSize / kGroups : kValueSize;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kKeys = kTiling.keys;
  static constexpr int kColumns = kKeys / 4;  // Of each of its two rows, that a thread holds.
  static constexpr int kStages = kTiling.stages;
  static constexpr int kValueStages = kStages + kTiling.more_value_stages;
  static constexpr bool kQueriesInRegisters = kTiling.query_stages == 0;
  static constexpr int kQueryStages = kQueriesInRegisters ? 1 : kTiling.query_stages;
  static constexpr int kOutColumns = kTiling.out_columns;
  static constexpr int kMaskBytes = kTiling.mask_bytes;

  static constexpr bool kGeneral = has(kFeatures, hopper::kGeneral);
  static constexpr bool kMayDrop = has(kFeatures, hopper::kGeneral | kDropout);
  static constexpr bool kMayCap = has(kFeatures, kCap);
  static constexpr bool kMayMask = has(kFeatures, kMask);
  static constexpr bool kMayBias = has(kFeatures, kBias);
  static constexpr bool kHasNotes = kMayMask || kMayBias;
  // It leaves the softmax something Pending. Beside a cap there are no registers for that.
  static constexpr bool kDefers = has(kFeatures, kMask | kBias | kDropout) && !kGeneral && !kMayCap;
  static constexpr bool kChannelScale = has(kFeatures, hopper::kChannelScale);
  // The product with the values counts the weights by columns of ones. General kernels lack the room.
  static constexpr bool kCountsByOnes = has(kFeatures, kExact);
};

}  // namespace seqkern::cuda::hopper::forward
