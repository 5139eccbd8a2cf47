#include "opencl/api.h"

#include <dlfcn.h>
#include <pthread.h>

#include <new>
#include <optional>

namespace seqkern::opencl {
namespace {

// A driver's threads do not survive a fork, and a child that gives them work waits forever.
bool lost_driver = false;

std::optional<Api> load() {
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return std::nullopt;
  Api found{};
#define SEQKERN_LOAD(name)                                                        \
  found.name = reinterpret_cast<decltype(&cl##name)>(dlsym(library, "cl" #name)); \
  if (!found.name) return std::nullopt;
  SEQKERN_OPENCL_FUNCTIONS(SEQKERN_LOAD)
#undef SEQKERN_LOAD
  pthread_atfork(nullptr, nullptr, [] { lost_driver = true; });
  return found;
}

const std::optional<Api>& loaded() {
  static const std::optional<Api> kApi = load();
  return kApi;
}

const char* status_name(cl_int status) {
#define SEQKERN_NAME(name) \
  case name: return #name;
  switch (status) {
    SEQKERN_NAME(CL_DEVICE_NOT_AVAILABLE)
    SEQKERN_NAME(CL_OUT_OF_RESOURCES)
    SEQKERN_NAME(CL_INVALID_VALUE)
    SEQKERN_NAME(CL_INVALID_CONTEXT)
    SEQKERN_NAME(CL_INVALID_COMMAND_QUEUE)
    SEQKERN_NAME(CL_INVALID_MEM_OBJECT)
    SEQKERN_NAME(CL_INVALID_KERNEL_NAME)
    SEQKERN_NAME(CL_INVALID_ARG_INDEX)
    SEQKERN_NAME(CL_INVALID_ARG_VALUE)
    SEQKERN_NAME(CL_INVALID_ARG_SIZE)
    SEQKERN_NAME(CL_INVALID_KERNEL_ARGS)
    SEQKERN_NAME(CL_INVALID_WORK_GROUP_SIZE)
    SEQKERN_NAME(CL_INVALID_GLOBAL_WORK_SIZE)
    default: return "an error";
  }
#undef SEQKERN_NAME
}

}  // namespace

bool has_loader() { return loaded().has_value(); }

bool is_forked_child() { return lost_driver; }

const Api& api() {
  if (lost_driver) {
    kCheck.fail<BackendError>(
        "this process was forked after the devices were listed, expected one that was spawned or forked "
        "earlier");
  }
  const std::optional<Api>& found = loaded();
  if (!found) kCheck.fail<BackendError>("this machine has no OpenCL loader, expected libOpenCL.so.1");
  return *found;
}

void check(cl_int status, std::string_view doing) {
  if (status == CL_SUCCESS) return;
  if (status == CL_OUT_OF_HOST_MEMORY || status == CL_MEM_OBJECT_ALLOCATION_FAILURE) throw std::bad_alloc();
  kCheck.fail<BackendError>(status_name(status), " (", status, ") while ", doing);
}

}  // namespace seqkern::opencl
