#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "opencl/api.h"
#include "opencl/device.h"
#include "opencl/program.h"

namespace seqkern::opencl {

// The compiled programs of one device in one OpenCL context. Threads may share it.
class ProgramCache {
 public:
  struct Entry {
    Owned<cl_kernel> kernel;
    std::mutex mutex;  // A cl_kernel holds its arguments, so launches take turns.
  };

  // The same cache for all queues with this one's context and device, for as long as anyone holds it.
  static std::shared_ptr<ProgramCache> of(cl_command_queue queue);

  ProgramCache(cl_context context, cl_device_id device) : context_(context), device_(device) {}

  cl_context context() const { return context_; }
  cl_device_id device() const { return device_; }

  // Compiles the program on its first use. A failure is a BackendError with the build log.
  Entry& find(const Program& program, const DeviceInfo& device, const char* kernel_name);

 private:
  struct Compiled {
    std::mutex mutex;  // Held while it compiles, which other programs need not wait for.
    Owned<cl_program> program;
    std::map<std::string, Entry, std::less<>> kernels;
  };

  Owned<cl_program> build(const Program& program, const std::string& macros) const;

  cl_context context_;
  cl_device_id device_;
  std::mutex mutex_;
  std::map<std::string, Compiled> programs_;
};

}  // namespace seqkern::opencl
