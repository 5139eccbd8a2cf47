// The OpenCL back end of a build that has none.
#include "opencl/backend.h"
#include "seqkern/error.h"

namespace seqkern {
namespace {

[[noreturn]] void refuse() {
  throw BackendError(
      "opencl: this build of seqkern has no OpenCL back end; to add it, install CL/cl.h and a driver, as "
      "with `apt install opencl-c-headers pocl-opencl-icd`, and run `make run` or pip again");
}

}  // namespace

std::vector<OpenClDevice> opencl_devices() { return {}; }
OpenClQueue opencl_queue(int) { refuse(); }
int opencl_device_of(OpenClQueue) { refuse(); }
void opencl_synchronize(OpenClQueue) { refuse(); }

// No buffer can be made, so none is ever moved, copied or destroyed.
OpenClBuffer::OpenClBuffer(OpenClQueue, size_t) { refuse(); }
OpenClBuffer OpenClBuffer::wrap(OpenClQueue, OpenClMemory) { refuse(); }
OpenClBuffer::OpenClBuffer(OpenClBuffer&&) noexcept = default;
OpenClBuffer& OpenClBuffer::operator=(OpenClBuffer) noexcept { return *this; }
OpenClBuffer::~OpenClBuffer() {}
void OpenClBuffer::upload(const void*) const { refuse(); }
void OpenClBuffer::download(void*) const { refuse(); }

std::shared_ptr<const Backend> opencl::make_backend(OpenClQueue, const OpenClOptions&) { refuse(); }

}  // namespace seqkern
