// What the kernels that give a block to a row of logits share.
#pragma once

#include "backend/loss_rules.h"
#include "cuda/exponential.cuh"
#include "cuda/lanes.cuh"

namespace seqkern::cuda::loss {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;

// A thread takes this many neighbours at once: 16 bytes of 16-bit gradients.
inline constexpr int kRun = 8;
static_assert(LossRowsProblem::kPitchStep % kRun == 0);

template <class T>
struct alignas(16) Run {
  T values[kRun];
};

// The start of shared memory.
struct alignas(128) Exchange {
  float of_warps[kWarps];
  LogitTotals<float> of_block;
};

__device__ __forceinline__ Exchange& shared_exchange() {
  extern __shared__ Exchange loss_memory[];
  return *loss_memory;
}

// The team of backend/loss_rules.h. Its reductions are barriers too.
struct Block {
  int64_t rank;
  int64_t size = kThreads;

  __device__ static float sum(float value) {
    return sum_over_lanes(exchange(sum_over_lanes(value, kWarpSize)), kWarps);
  }
  __device__ static float max(float value) {
    return maximum_over_lanes(exchange(maximum_over_lanes(value, kWarpSize)), kWarps);
  }

  // Gives each kWarps neighbouring lanes the values of all warps.
  __device__ static float exchange(float value) {
    float* of_warps = shared_exchange().of_warps;
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return of_warps[threadIdx.x % kWarps];
  }
};

// The intrinsics are never fused with what follows, so a logit has the same bits wherever it is used.
struct LogitRule {
  float scale;
  float cap;  // 0 for none.
  float inverse_cap;

  __host__ __device__ explicit LogitRule(const LossRowsProblem& problem)
      : scale(static_cast<float>(problem.logit_scale)),
        cap(static_cast<float>(problem.softcap)),
        inverse_cap(cap > 0 ? 1 / cap : 0) {}

  __device__ float scaled(float biased) const { return __fmul_rn(biased, scale); }
  __device__ float capped(float logit) const { return __fmul_rn(cap, tanhf(logit * inverse_cap)); }
};

__device__ __forceinline__ float power(float logit, float top) { return fast_exp2((logit - top) * kLog2e); }

}  // namespace seqkern::cuda::loss
