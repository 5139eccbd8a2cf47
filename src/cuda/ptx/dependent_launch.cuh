// On Hopper a kernel can start while the one before it in the stream still runs.
#pragma once

#include "cuda/launch.cuh"

namespace seqkern::cuda::ptx {

// Once all blocks have called this, a next kernel that was launched early may start.
__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Some thread of a kernel that was launched early must call this, or its end would not imply the other's.
__device__ __forceinline__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// For grids of at most kMaxBlocks, with no more shared memory than a kernel has without asking.
template <class... Parameters, class... Arguments>
void launch_early(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid,
                  const Arguments&... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = grid.shared_memory,
                                  .stream = queue.stream,
                                  .attrs = &early,
                                  .numAttrs = 1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace seqkern::cuda::ptx
