// What the host hands to the forward kernel of Longformer's ordinary rows.
#pragma once

#include "cuda/attention/hopper/forward/parameters.h"
#include "cuda/longformer/companion.h"

namespace seqkern::cuda::hopper::forward {

// A tile of keys is filled in pieces of this many, each either gathered or from the band.
inline constexpr int kPieceKeys = 64;

struct LongformerParameters : Parameters {
  TokenIndex tokens;
  Division division;
};

// Larger heads lack the shared memory to hold two tiles of keys while more arrive.
constexpr bool staggers(int head_size, Features features) {
  return head_size == 64 && !has(features, kGeneral | kDropout);
}

constexpr Tiling longformer_tiling(int head_size, Features features) {
  Tiling tiling = tiling_of(head_size, features);
  if (head_size == 128 && !has(features, kGeneral)) tiling.query_stages = 1;  // No registers are spare.
  // Values are released a step later than keys. Without this stage, each work would first wait for them.
  if (staggers(head_size, features)) tiling.more_value_stages = 1;
  return tiling;
}

template <class T>
void launch_longformer(const Queue& queue, int head_size, Features features,
                       const LongformerParameters& parameters);

}  // namespace seqkern::cuda::hopper::forward
