// The machine's devices, and seqkern's own queue on each.
#include <algorithm>
#include <map>
#include <mutex>

#include "opencl/api.h"
#include "opencl/device.h"
#include "opencl/program_cache.h"

namespace seqkern {
namespace opencl {
namespace {

struct FoundDevice {
  cl_platform_id platform;
  cl_device_id id;
  DeviceInfo info;
};

// A failure means that there are none, as for a platform whose hardware is absent.
template <class Id, class List, class... Among>
std::vector<Id> list_ids(List list, Among... among) {
  cl_uint count = 0;
  if (list(among..., 0, nullptr, &count) != CL_SUCCESS) return {};
  std::vector<Id> ids(count);
  return list(among..., count, ids.data(), nullptr) == CL_SUCCESS ? ids : std::vector<Id>{};
}

template <class T>
T property(cl_device_id device, cl_device_info name) {
  return ask<T>(api().GetDeviceInfo, device, name);
}

bool is_usable(cl_device_id device) {
  return property<cl_bool>(device, CL_DEVICE_AVAILABLE) &&
         property<std::string>(device, CL_DEVICE_VERSION) >= "OpenCL 1.2" &&
         property<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE) &&
         property<cl_bool>(device, CL_DEVICE_ENDIAN_LITTLE);
}

DeviceInfo describe(cl_platform_id platform, cl_device_id device) {
  const auto extensions = property<std::string>(device, CL_DEVICE_EXTENSIONS);
  const size_t group_size = property<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE);
  const auto platform_name = ask<std::string>(api().GetPlatformInfo, platform, CL_PLATFORM_NAME);
  return {{.index = 0,
           .name = property<std::string>(device, CL_DEVICE_NAME),
           .platform = platform_name,
           .is_gpu = (property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0,
           .has_f64 = extensions.find("cl_khr_fp64") != std::string::npos,
           .compute_units = static_cast<int>(property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
           .max_group_size = static_cast<int>(std::min<size_t>(group_size, INT32_MAX)),
           .local_memory = static_cast<int>(
               std::min<cl_ulong>(property<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE), INT32_MAX)),
           .max_buffer = property<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
           .memory = property<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE)},
          platform_name == "NVIDIA CUDA"};
}

std::vector<FoundDevice> find_devices() {
  std::vector<FoundDevice> found;
  if (!has_loader()) return found;
  for (const cl_platform_id platform : list_ids<cl_platform_id>(api().GetPlatformIDs)) {
    for (const cl_device_id device :
         list_ids<cl_device_id>(api().GetDeviceIDs, platform, CL_DEVICE_TYPE_ALL)) {
      if (is_usable(device)) found.push_back({platform, device, describe(platform, device)});
    }
  }
  std::stable_partition(found.begin(), found.end(),
                        [](const FoundDevice& device) { return device.info.is_gpu; });
  for (size_t index = 0; index < found.size(); ++index) found[index].info.index = static_cast<int>(index);
  return found;
}

const std::vector<FoundDevice>& all_devices() {
  static const std::vector<FoundDevice> kDevices = find_devices();
  return kDevices;
}

const FoundDevice& device_at(int index) {
  const auto count = static_cast<int>(all_devices().size());
  if (index < 0 || index >= count) {
    kCheck.fail<BackendError>("there is no device ", index, ": this machine has ", count,
                              has_loader() ? "" : ", and no libOpenCL.so.1");
  }
  return all_devices()[index];
}

struct OwnQueue {
  cl_command_queue queue;
  std::shared_ptr<ProgramCache> programs;  // Held so that they outlast each context.
};

OwnQueue make_queue(const FoundDevice& device) {
  const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM,
                                              reinterpret_cast<cl_context_properties>(device.platform), 0};
  cl_int status = CL_SUCCESS;
  const cl_context context = api().CreateContext(properties, 1, &device.id, nullptr, nullptr, &status);
  check(status, "making a context");
  const cl_command_queue queue = api().CreateCommandQueue(context, device.id, 0, &status);
  check(status, "making a queue");
  return {queue, ProgramCache::of(queue)};
}

}  // namespace

DeviceInfo device_info(int index, const OpenClOptions& options) {
  DeviceInfo info = device_at(index).info;
  const auto cap = [&](int& limit, const char* name, std::optional<int> most, int least) {
    if (!most) return;
    kCheck.value(*most >= least, name, " is ", *most, ", expected at least ", least);
    limit = std::min(limit, *most);
    info.has_ptx = false;
  };
  cap(info.max_group_size, "max_group_size", options.max_group_size, OpenClOptions::kLeastGroupSize);
  cap(info.local_memory, "max_local_memory", options.max_local_memory, OpenClOptions::kLeastLocalMemory);
  return info;
}

}  // namespace opencl

std::vector<OpenClDevice> opencl_devices() {
  std::vector<OpenClDevice> devices;
  for (const auto& device : opencl::all_devices()) devices.push_back(device.info);
  return devices;
}

OpenClQueue opencl_queue(int device) {
  static std::mutex mutex;
  // Never destroyed: the driver may be gone by then.
  static auto& queues = *new std::map<int, opencl::OwnQueue>;
  const std::lock_guard lock(mutex);
  if (!queues.contains(device)) queues.emplace(device, opencl::make_queue(opencl::device_at(device)));
  return queues.at(device).queue;
}

int opencl_device_of(OpenClQueue queue) {
  using namespace opencl;
  kCheck.value(queue != nullptr, "the queue is null, expected a cl_command_queue");
  // A sub-device counts as the device that it is a part of.
  for (auto id = ask<cl_device_id>(api().GetCommandQueueInfo, queue, CL_QUEUE_DEVICE); id;
       id = property<cl_device_id>(id, CL_DEVICE_PARENT_DEVICE)) {
    const auto found = std::ranges::find(all_devices(), id, &FoundDevice::id);
    if (found != all_devices().end()) return found->info.index;
  }
  kCheck.fail<BackendError>(
      "the queue's device is not one of opencl_devices(), expected one with a compiler for OpenCL 1.2");
}

void opencl_synchronize(OpenClQueue queue) {
  opencl::check(opencl::api().Finish(queue), "waiting for the queue");
}

}  // namespace seqkern
