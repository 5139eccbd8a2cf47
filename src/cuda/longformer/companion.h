// The global rows wait for memory, and the ordinary rows for arithmetic. So on Hopper they run side by side:
// the persistent kernel of the ordinary rows leaves some multiprocessors to a kernel that is launched early.
#pragma once

#include <functional>

#include "cuda/longformer/token_index.h"

namespace seqkern::cuda {

// How the multiprocessors are divided. Only the device knows which items have work for the companion.
struct Division {
  int multiprocessors = 0;
  float left_per_item = 0;

  // Of the persistent kernel's blocks, those beyond this many end at once.
  SEQKERN_INLINE int working_blocks(int blocks, const TokenIndex& index) const {
    const int kept =
        multiprocessors - static_cast<int>(left_per_item * static_cast<float>(*index.items_with_few));
    return blocks < kept ? blocks : kept;
  }
};

struct Companion {
  Division division;
  std::function<void()> launch = [] {};  // To be called right after the persistent kernel's launch.
};

}  // namespace seqkern::cuda
