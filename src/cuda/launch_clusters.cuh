#pragma once

#include "cuda/launch.cuh"

namespace seqkern::cuda {

// Like launch, in clusters of `cluster_size` blocks, for a kernel without static shared memory. Needs Hopper.
template <class... Parameters, class... Arguments>
void launch_clusters(const Queue& queue, void (*kernel)(Parameters...), const Grid& grid, int cluster_size,
                     const Arguments&... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.device.shared_memory),
        "reserving shared memory");
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared_memory,
                                  queue.stream,      &cluster,           1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace seqkern::cuda
