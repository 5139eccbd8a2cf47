#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace seqkern::cuda {

// Launches a kernel that begins with ptx::follow_previous_kernel, early where the device can. Its code for
// Hopper must be made for compute_90.
template <class Kernel, class... Arguments>
void launch_following(const Queue& queue, Kernel kernel, Grid grid, const Arguments&... arguments) {
  grid.early = queue.device.best_path() == CudaPath::kHopper;
  launch(queue, kernel, grid, arguments...);
}

}  // namespace seqkern::cuda
