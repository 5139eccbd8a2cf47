#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/attention/hopper/narrow/tiling.h"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::hopper::narrow {

// How many blocks share each head's tokens, for a grid of about `per_multiprocessor` on each.
inline int splits_for(const AttentionInputs& inputs, const DeviceInfo& device, int64_t per_multiprocessor) {
  // With fewer, gathering the global tokens would take most of a block's time.
  constexpr int64_t kFewestTiles = 4;
  const int64_t wanted = per_multiprocessor * device.multiprocessors / (inputs.batch * inputs.q_heads);
  const int64_t splits = lesser(wanted, inputs.k_len / (kFewestTiles * kTileRows));
  return static_cast<int>(clamped(splits, 1, Cut::kMostSplits));
}

}  // namespace seqkern::cuda::hopper::narrow
