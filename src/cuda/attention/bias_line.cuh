// A distance bias as CUDA kernels read it.
#pragma once

#include <cstdint>

#include "cuda/attention/span.h"
#include "cuda/element.cuh"

namespace seqkern::cuda {

// Where a sequence's query 0 stands among its keys, if there is a bias. Farther than 2^30, all distances are
// beyond its reach.
__device__ __forceinline__ int first_position(const AttentionInputs& inputs, const Span& sequence) {
  if (!inputs.distance_bias || sequence.key_count == 0) return 0;
  const KeyVisibility& visibility = inputs.visibility;
  const bool aligns_last = inputs.packing && inputs.packing.aligns_last;
  const VectorView& own = aligns_last ? visibility.kv_lengths : visibility.q_offsets;
  const int64_t common = aligns_last ? (own ? 0 : sequence.k_len) - sequence.q_len : visibility.q_offset;
  return static_cast<int>(clamped(common + (own ? own.integer(sequence.index) : 0), -(1 << 30), 1 << 30));
}

// The biases along a row of scores. A step is one key onwards, or one query back.
class BiasLine {
 public:
  // `distance` is the key less the query's position, at step 0.
  __device__ __forceinline__ BiasLine(const DistanceBias& bias, int head, int distance)
      : bias_(bias),
        row_(static_cast<const char*>(bias.table.at(0, head, 0))),
        origin_(distance + static_cast<int>(bias.reach)) {}

  __device__ __forceinline__ float at(int step) const {
    return load_element(address(step), bias_.table.dtype, 0);
  }

  // Whether all biases from step 0 to this one are the same element, beyond the reach.
  __device__ __forceinline__ bool is_flat_to(int step) const { return column(0) == column(step); }

  // The biases from step 0 to this one, if they lie side by side as f32. Else null.
  __device__ __forceinline__ const float* run_to(int step) const {
    const bool is_run = bias_.table.dtype == DType::kF32 && bias_.table.channel_stride == 1 &&
                        column(step) - column(0) == step;
    return is_run ? reinterpret_cast<const float*>(row_) + origin_ : nullptr;
  }

  __device__ __forceinline__ uint32_t column(int step) const {
    return max(min(origin_ + step, 2 * static_cast<int>(bias_.reach)), 0);
  }

  __device__ __forceinline__ const char* address(int step) const {
    return row_ + column(step) * (bias_.table.channel_stride * bias_.table.element_size);
  }

 private:
  const DistanceBias& bias_;
  const char* row_;
  int origin_;
};

}  // namespace seqkern::cuda
