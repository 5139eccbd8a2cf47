// Into how many parts the keys of a sequence are split, where only the device knows their number.
#pragma once

#include <cmath>

#include "cuda/attention/scheduler.h"

namespace seqkern::cuda {

SEQKERN_INLINE int seen_keys(const Band& band) {
  return static_cast<int>(greater(band.key_count - greater(band.first_shift, 0), 0));
}

// `all_keys` counts them once for each tile of queries. Rounded up, so that the splits never need more places
// than Scheduler::add gives them.
SEQKERN_INLINE float keys_per_split(float all_keys, int works, int fewest_keys) {
  return fmaxf(all_keys / static_cast<float>(works) * (1 + 0x1p-16F), static_cast<float>(fewest_keys));
}

// Splits that are a quarter too long cost less than a second wave of blocks would.
SEQKERN_INLINE int shared_splits(int keys, float split_keys) {
  const float ideal = static_cast<float>(keys) / split_keys;
  const float fewer = fminf(floorf(ideal + 0x1p-7F), ceilf(ideal));
  return static_cast<int>(fminf(fmaxf(ideal <= 1.25F * fewer ? fewer : ceilf(ideal), 1), Cut::kMostSplits));
}

}  // namespace seqkern::cuda
