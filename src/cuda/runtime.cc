#include "cuda/runtime.h"

#include <array>
#include <new>
#include <vector>

#include "core/checker.h"
#include "core/integers.h"
#include "cuda/backend.h"

namespace seqkern {
namespace cuda {
namespace {

constexpr Checker kCheck{"cuda"};

DeviceInfo describe(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading a device's attributes");
    return value;
  };
  return {.index = device,
          .capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                        attribute(cudaDevAttrComputeCapabilityMinor),
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_memory = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize)};
}

struct Machine {
  cudaError_t status;
  std::vector<DeviceInfo> devices;
};

const Machine& machine() {
  static const Machine found = [] {
    int count = 0;
    Machine result{cudaGetDeviceCount(&count), {}};
    for (int device = 0; result.status == cudaSuccess && device < count; ++device) {
      result.devices.push_back(describe(device));
    }
    return result;
  }();
  return found;
}

[[noreturn]] void refuse_driver() {
  int version = 0;  // 1000 times the major version and 10 times the minor one, or 0 without a driver.
  cudaDriverGetVersion(&version);
  if (version == 0) kCheck.fail<BackendError>("this machine has no NVIDIA driver");
  kCheck.fail<BackendError>("the driver is for CUDA ", version / 1000, '.', version % 1000 / 10,
                            ", expected one for this build's CUDA ", CUDART_VERSION / 1000, " or later");
}

// The same limit for every launch of the kernel, since other threads may be launching it too.
void allow_all_shared_memory(const DeviceInfo& device, const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's attributes");
  const int limit = device.shared_memory - static_cast<int>(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes == limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "reserving shared memory");
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  kCheck.fail<BackendError>(action, " failed: ", cudaGetErrorString(status));
}

const DeviceInfo& device_info(int device) {
  const auto& [status, devices] = machine();
  if (status == cudaErrorInsufficientDriver) refuse_driver();
  check(status, "looking for a driver and a GPU");
  if (device < 0 || device >= std::ssize(devices)) {
    kCheck.fail<BackendError>("the device is ", device, ", expected 0 to ", std::ssize(devices) - 1);
  }
  const DeviceInfo& info = devices[device];
  if (!info.is_supported()) {
    kCheck.fail<BackendError>("device ", device, " has compute capability ", info.capability / 10, '.',
                              info.capability % 10, ", expected 8.0 or later");
  }
  return info;
}

void launch_untyped(const Queue& queue, const void* kernel, const Grid& grid,
                    std::initializer_list<const void*> arguments) {
  if (grid.blocks == 0) return;
  constexpr size_t kSharedWithoutAsking = 48 << 10;
  if (grid.shared_memory > kSharedWithoutAsking) allow_all_shared_memory(queue.device, kernel);
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = dim3(lesser(grid.blocks, kMaxBlocks)),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = grid.shared_memory,
                            .stream = queue.stream,
                            .attrs = attributes.data(),
                            .numAttrs = 0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  constexpr int kClusterWithoutAsking = 8;
  if (grid.cluster_size > kClusterWithoutAsking)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  if (grid.cluster_size > 0) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  if (grid.early) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.begin())), "launching a kernel");
}

std::byte* allocate(int device, CudaStream stream, size_t bytes) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  if (bytes > 0) check(cudaMallocAsync(&memory, bytes, stream), "allocating memory");
  return static_cast<std::byte*>(memory);
}

void release(int device, CudaStream stream, void* memory) noexcept {
  if (!memory) return;
  try {
    const DeviceScope scope(device);
    check(cudaFreeAsync(memory, stream), "releasing memory");
  } catch (const std::exception&) {
    return;  // The context is broken or shutting down, and its memory goes with it.
  }
}

void copy(int device, CudaStream stream, void* destination, const void* source, size_t bytes) {
  const DeviceScope scope(device);
  if (bytes > 0) check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "a copy");
}

}  // namespace cuda

std::vector<CudaDevice> cuda_devices() {
  std::vector<CudaDevice> usable;
  for (const cuda::DeviceInfo& info : cuda::machine().devices) {
    if (!info.is_supported()) continue;
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, info.index), "reading a device's properties");
    std::vector<CudaPath> paths{CudaPath::kPlain, CudaPath::kAmpere};
    if (info.best_path() == CudaPath::kHopper) paths.push_back(CudaPath::kHopper);
    usable.push_back({info.index, properties.name, info.capability, info.multiprocessors,
                      properties.totalGlobalMem, paths});
  }
  return usable;
}

void cuda_synchronize(int device, CudaStream stream) {
  const cuda::DeviceScope scope(device);
  cuda::check(cudaStreamSynchronize(stream), "waiting for the stream");
}

}  // namespace seqkern
