#include "opencl/program_cache.h"

#include <utility>

namespace seqkern::opencl {

std::shared_ptr<ProgramCache> ProgramCache::of(cl_command_queue queue) {
  const auto context = ask<cl_context>(api().GetCommandQueueInfo, queue, CL_QUEUE_CONTEXT);
  const auto device = ask<cl_device_id>(api().GetCommandQueueInfo, queue, CL_QUEUE_DEVICE);
  static std::mutex mutex;
  static std::map<std::pair<cl_context, cl_device_id>, std::weak_ptr<ProgramCache>> caches;
  const std::lock_guard lock(mutex);
  std::erase_if(caches, [](const auto& item) { return item.second.expired(); });
  std::weak_ptr<ProgramCache>& known = caches[{context, device}];
  std::shared_ptr<ProgramCache> cache = known.lock();
  if (!cache) known = cache = std::make_shared<ProgramCache>(context, device);
  return cache;
}

Owned<cl_program> ProgramCache::build(const Program& program, const std::string& macros) const {
  const std::string source = program.source();
  const char* text = source.c_str();
  cl_int status = CL_SUCCESS;
  Owned<cl_program> built(api().CreateProgramWithSource(context_, 1, &text, nullptr, &status));
  check(status, "making a program");
  // Without -w some compilers print a count of their warnings to the process's stderr.
  const std::string options = "-cl-std=CL1.2 -w" + macros;
  status = api().BuildProgram(built.get(), 1, &device_, options.c_str(), nullptr, nullptr);
  if (status != CL_SUCCESS) {
    kCheck.fail<BackendError>(
        "cannot compile ", program.path(), " with ", options, " (error ", status, "):\n",
        ask<std::string>(api().GetProgramBuildInfo, built.get(), device_, CL_PROGRAM_BUILD_LOG));
  }
  return built;
}

ProgramCache::Entry& ProgramCache::find(const Program& program, const DeviceInfo& device,
                                        const char* kernel_name) {
  const std::string macros =
      Program(program).define("IS_GPU", device.is_gpu).define("HAS_PTX", device.has_ptx).macros();
  const std::string key = std::string(program.path()) + macros;
  std::unique_lock cache_lock(mutex_);
  Compiled& compiled = programs_[key];
  cache_lock.unlock();

  const std::lock_guard lock(compiled.mutex);
  if (!compiled.program) compiled.program = build(program, macros);
  Entry& entry = compiled.kernels[kernel_name];
  if (!entry.kernel) {
    cl_int status = CL_SUCCESS;
    entry.kernel.reset(api().CreateKernel(compiled.program.get(), kernel_name, &status));
    check(status, std::string("looking for the kernel ") + kernel_name);
  }
  return entry;
}

}  // namespace seqkern::opencl
