#pragma once

#include <vector>

#include "seqkern/seqkern.h"

namespace seqkern::test {

// One for each back end that has a device.
inline std::vector<Context> all_contexts() {
  std::vector<Context> contexts{Context::cpu()};
  if (!cuda_devices().empty()) contexts.push_back(Context::cuda(cuda_devices()[0].index));
  if (!opencl_devices().empty()) contexts.push_back(Context::opencl(opencl_queue()));
  return contexts;
}

}  // namespace seqkern::test
