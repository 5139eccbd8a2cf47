// The list of attention's forward kernels.
#pragma once

#include "cuda/attention/hopper/forward/kernel.cuh"
#include "cuda/attention/hopper/forward/masked_walk.cuh"

namespace seqkern::cuda::hopper::forward {

template <class T, int kHeadSize>
void launch_forward(const Queue& queue, Features features, const Parameters& parameters) {
  const auto launch_with = [&](auto listed) {
    constexpr Features kFeatures = decltype(listed)::value;
    launch_kernel<T, kHeadSize, kFeatures,
                  std::conditional_t<has(kFeatures, kMask | kBias), MaskedWalk, BandWalk>>(queue, parameters);
  };
  if constexpr (kHeadSize == 64) with_one_of<kSmallTiles>(features, launch_with);
  if constexpr (kHeadSize == 192) with_one_of<kNarrowValues>(features, launch_with);
  if constexpr (has_all_features(kHeadSize)) {
    with_features<kHeadSize>(features, launch_with);
  } else {
    with_one_of<0>(features, launch_with);
  }
}

}  // namespace seqkern::cuda::hopper::forward
