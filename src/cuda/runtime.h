// The CUDA runtime, with its errors turned into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "cuda/device.h"
#include "cuda/driver_context.h"

namespace seqkern::cuda {

// Throws std::bad_alloc for exhausted memory, and otherwise a BackendError that says "<action> failed".
void check(cudaError_t status, const char* action);

// Throws BackendError if there is no driver or no such device, or if it is too old.
const DeviceInfo& device_info(int device);

// A kernel that may have more work than this strides over it.
inline constexpr int64_t kMaxBlocks = INT32_MAX;

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_memory = 0;
  // These two need Hopper.
  int cluster_size = 0;  // In blocks, or 0 without clusters.
  bool early = false;    // It may start before the kernel ahead of it ends: see ptx/dependent_launch.cuh.
};

// Takes the addresses of the kernel's arguments. launch.cuh has the form that checks their types.
void launch_untyped(const Queue& queue, const void* kernel, const Grid& grid,
                    std::initializer_list<const void*> arguments);

}  // namespace seqkern::cuda
