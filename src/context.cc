// The only place that names the back ends.
#include "seqkern/context.h"

#include "backend/backend.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "opencl/backend.h"

namespace seqkern {

Context Context::cpu(const CpuOptions& options) { return Context(cpu::make_backend(options)); }

Context Context::cuda(int device, CudaStream stream, const CudaOptions& options) {
  return Context(cuda::make_backend(device, stream, options));
}

Context Context::opencl(OpenClQueue queue) { return opencl(queue, {}); }

Context Context::opencl(OpenClQueue queue, const OpenClOptions& options) {
  return Context(opencl::make_backend(queue, options));
}

Device Context::device() const { return backend_->device(); }

std::vector<std::string_view> backends() {
  std::vector<std::string_view> names{"cpu"};
  if (!cuda_devices().empty()) names.emplace_back("cuda");
  if (!opencl_devices().empty()) names.emplace_back("opencl");
  return names;
}

}  // namespace seqkern
