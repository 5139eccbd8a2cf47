// The runtime works in whichever context is current. Its own cudaSetDevice would replace the caller's by the
// primary one, and going back to a device would create a context there.
#include "cuda/driver_context.h"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <new>

#include "core/checker.h"
#include "cuda/runtime.h"

namespace seqkern::cuda {
namespace {

// Only after device_info has succeeded: the runtime has then loaded and initialised the driver.
void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol)
    Checker{"cuda"}.fail<BackendError>("the driver lacks ", name, ", expected one for CUDA 12 or later");
  return symbol;
}

struct Driver {
#define SEQKERN_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_symbol(#name))
  decltype(&cuCtxGetDevice) current_device = SEQKERN_FUNCTION(cuCtxGetDevice);
  decltype(&cuCtxGetId) context_id = SEQKERN_FUNCTION(cuCtxGetId);
  decltype(&cuCtxPushCurrent_v2) push = SEQKERN_FUNCTION(cuCtxPushCurrent_v2);
  decltype(&cuCtxPopCurrent_v2) pop = SEQKERN_FUNCTION(cuCtxPopCurrent_v2);
  decltype(&cuDeviceGet) device_at = SEQKERN_FUNCTION(cuDeviceGet);
  decltype(&cuDevicePrimaryCtxRetain) retain_primary = SEQKERN_FUNCTION(cuDevicePrimaryCtxRetain);
  decltype(&cuGetErrorString) describe = SEQKERN_FUNCTION(cuGetErrorString);
#undef SEQKERN_FUNCTION
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

void check_driver(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  const char* cause = nullptr;
  driver().describe(status, &cause);
  Checker{"cuda"}.fail<BackendError>(action, " failed: ", cause ? cause : "an unknown error");
}

// It is kept for good, as the runtime keeps it: its end would take the queued work along.
CUcontext primary_context(CUdevice device) {
  static std::mutex mutex;
  static auto& retained = *new std::map<CUdevice, CUcontext>;  // A buffer may be released during exit.
  const std::lock_guard lock(mutex);
  CUcontext& context = retained[device];
  if (!context) check_driver(driver().retain_primary(&context, device), "making the device's context");
  return context;
}

}  // namespace

DeviceScope::DeviceScope(int device) {
  const int index = device_info(device).index;
  CUdevice wanted = 0;
  check_driver(driver().device_at(&wanted, index), "looking for the device");
  CUdevice current = 0;
  if (driver().current_device(&current) == CUDA_SUCCESS && current == wanted) return;
  check_driver(driver().push(primary_context(wanted)), "setting the device");
  has_pushed_ = true;
}

DeviceScope::~DeviceScope() {
  CUcontext own = nullptr;
  if (has_pushed_) driver().pop(&own);
}

uint64_t current_context_id() {
  unsigned long long id = 0;
  check_driver(driver().context_id(nullptr, &id), "reading the current context");
  return id;
}

}  // namespace seqkern::cuda
