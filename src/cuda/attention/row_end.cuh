// The end of a row's softmax, where its sink joins it. That is after any merge, so it counts once.
#pragma once

#include "cuda/attention/scores.cuh"

namespace seqkern::cuda {

// Out of line, as it tells four types apart.
inline __device__ __noinline__ float real_at(const VectorView& vector, int index) {
  return static_cast<float>(vector.real(index));
}

// -inf for none. The rows outside all packed sequences have none.
__device__ __forceinline__ float sink_of(const AttentionInputs& inputs, int sequence, int head) {
  return inputs.sinks && sequence >= 0 && sequence < inputs.batch ? real_at(inputs.sinks, head) : -INFINITY;
}

// For a sink that is not -inf.
__device__ __forceinline__ float lse_with_sink(float lse, float sink) {
  return fmaxf(lse, sink) + __logf(1 + __expf(-fabsf(lse - sink)));
}

struct RowEnd {
  float factor;        // That normalises the weighted values.
  float exact_factor;  // The same for an exact out.
  float lse;

  // The sums are of damped weights, relative to the reference.
  __device__ __forceinline__ static RowEnd of(float reference, float sum, float rounded_sum,
                                              const ScoreRule& rule, float sink = -INFINITY) {
    float lse = row_lse(reference, sum, rule.late, rule.damping);
    if (sink != -INFINITY) {
      // It may be infinite, where the sink leaves the keys nothing.
      const float weight = fast_exp2(fmaf(fmaf(-reference, rule.late, sink), kLog2e, -rule.damping));
      sum += weight;
      rounded_sum += weight;
      lse = lse_with_sink(lse, sink);
    }
    return {row_normaliser(sum), row_normaliser(rounded_sum), lse};
  }
};

}  // namespace seqkern::cuda
