#pragma once

#include "seqkern/opencl.h"

namespace seqkern::opencl {

// What a kernel is chosen by: the device, with its limits capped by the context's options.
struct DeviceInfo : OpenClDevice {
  // NVIDIA's compiler takes inline PTX, and 32 work-items in a row are a warp. Programs see it as HAS_PTX.
  bool has_ptx = false;
};

DeviceInfo device_info(int index, const OpenClOptions& options = {});

}  // namespace seqkern::opencl
