// What the choice of a kernel may know of a device. It is plain data, so that tests of choices need none.
#pragma once

#include "seqkern/cuda.h"

namespace seqkern::cuda {

inline constexpr int kWarpSize = 32;

struct DeviceInfo {
  int index;
  int capability;  // Ten times the compute capability.
  int multiprocessors;
  int shared_memory;  // The most bytes that a block can ask for.
  int l2_bytes;

  bool is_supported() const { return capability >= 80; }

  // Code for sm_90a runs on no later architecture.
  CudaPath best_path() const { return capability == 90 ? CudaPath::kHopper : CudaPath::kAmpere; }
};

// Where a kernel runs. The device is current by the time a launcher sees this.
struct Queue {
  DeviceInfo device;
  CudaStream stream;
};

}  // namespace seqkern::cuda
