// The CUDA back end of a build that has none.
#include "cuda/backend.h"
#include "seqkern/error.h"

namespace seqkern {
namespace {

[[noreturn]] void refuse() {
  throw BackendError(
      "cuda: this build of seqkern has no CUDA back end; to add it, install nvcc 12.5 or newer and run "
      "`make run CUDA=ON`, or give pip -Ccmake.define.SEQKERN_CUDA=ON");
}

}  // namespace

std::vector<CudaDevice> cuda_devices() { return {}; }
void cuda_synchronize(int, CudaStream) { refuse(); }

std::shared_ptr<const Backend> cuda::make_backend(int, CudaStream, const CudaOptions&) { refuse(); }
std::byte* cuda::allocate(int, CudaStream, size_t) { refuse(); }
void cuda::release(int, CudaStream, void*) noexcept {}
void cuda::copy(int, CudaStream, void*, const void*, size_t) { refuse(); }

}  // namespace seqkern
