#pragma once

#include "cuda/attention/hopper/backward/arguments.h"
#include "cuda/launch.cuh"

namespace seqkern::cuda::hopper::backward {

// Of dq's sums. A sequence without keys has none: it may be a margin too long for its few jobs to clear.
__device__ __forceinline__ uint32_t strips_of_each_head(const Span& sequence) {
  return sequence.key_count > 0 ? (sequence.q_len + GradientSums::kStripRows - 1U) / GradientSums::kStripRows
                                : 0;
}

// A warp clears one of `parts` of a key head's strips, and tells how many those were.
__device__ __forceinline__ int clear_share(const Arguments& arguments, uint32_t key_head, uint32_t part,
                                           uint32_t parts) {
  const GradientSums& sums = arguments.workspace.dq.sums;
  const auto kv_heads = static_cast<uint32_t>(arguments.problem.kv_heads);
  const uint32_t group = arguments.jobs.group.value();
  const Span sequence = arguments.jobs.schedule.sequence(key_head / kv_heads, arguments.problem);
  const uint32_t first = sums.strip_of(sequence.index, sequence.q_origin, key_head % kv_heads * group, 0);
  const uint32_t strips = strips_of_each_head(sequence);
  int count = 0;
#pragma unroll 1
  for (; part < group * strips; part += parts, ++count) {
    const uint32_t strip = first + part + part / strips * (sums.strips.per_head - strips);
    auto* zeros = reinterpret_cast<float4*>(sums.fragment(strip, 0)) + threadIdx.x % kWarpSize;
#pragma unroll 4
    for (uint32_t fragment = 0; fragment < sums.channels / GradientSums::kFragmentChannels; ++fragment)
      zeros[fragment * kWarpSize] = {};
  }
  return count;
}

}  // namespace seqkern::cuda::hopper::backward
