#pragma once

#include "cuda/attention/hopper/accumulator.cuh"
#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::hopper::narrow {

// Writes the first or the second of a thread's rows to its slot.
template <int kCount>
__device__ __forceinline__ void write_slot(const float (&values)[kCount], int row, float factor,
                                           const mma::SplitResults& slots, int64_t slot,
                                           int first_channel = 0) {
  float* to = slots.values + slot * slots.width + first_channel + first_column();
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4) {
    if (first_channel + column_of(i) < slots.width)
      *reinterpret_cast<float2*>(to + column_of(i)) = {values[i] * factor, values[i + 1] * factor};
  }
}

}  // namespace seqkern::cuda::hopper::narrow
