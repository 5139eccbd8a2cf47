// What the blocks of a row tell each other on Hopper. Code for other architectures is never launched in
// clusters or early, and does nothing here.
#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/inbox.cuh"
#include "cuda/softmax/plan.h"
#include "cuda/softmax/vectors.cuh"

namespace seqkern::cuda::softmax {

__device__ __forceinline__ ptx::Inbox& inbox() { return *reinterpret_cast<ptx::Inbox*>(shared_memory()); }

// Every thread of a general kernel calls this first.
__device__ __forceinline__ void announce_start(const Plan& plan) {
  if (plan.phase == Phase::kSummarise) ptx::let_next_kernel_start();
  if (plan.phase == Phase::kCluster) inbox().open();
}

}  // namespace seqkern::cuda::softmax
