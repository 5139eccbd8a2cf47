// The OpenCL 1.2 functions that the runtime calls. Launchers need none of this.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/checker.h"

namespace seqkern::opencl {

// clang-format off
#define SEQKERN_OPENCL_FUNCTIONS(X) \
  X(BuildProgram) X(CreateBuffer) X(CreateCommandQueue) X(CreateContext) X(CreateKernel) \
  X(CreateProgramWithSource) X(EnqueueNDRangeKernel) X(EnqueueReadBuffer) X(EnqueueWriteBuffer) X(Finish) \
  X(GetCommandQueueInfo) X(GetDeviceIDs) X(GetDeviceInfo) X(GetKernelWorkGroupInfo) X(GetMemObjectInfo) \
  X(GetPlatformIDs) X(GetPlatformInfo) X(GetProgramBuildInfo) X(ReleaseCommandQueue) X(ReleaseEvent) \
  X(ReleaseKernel) X(ReleaseMemObject) X(ReleaseProgram) X(RetainCommandQueue) X(RetainMemObject) \
  X(SetEventCallback) X(SetKernelArg)
// clang-format on

struct Api {
#define SEQKERN_DECLARE(name) decltype(&cl##name) name;  // NOLINT(bugprone-macro-parentheses)
  SEQKERN_OPENCL_FUNCTIONS(SEQKERN_DECLARE)
#undef SEQKERN_DECLARE
};

inline constexpr Checker kCheck{"opencl"};

bool has_loader();

// Whether the loader was opened by a parent process.
bool is_forked_child();

// A BackendError without a loader, and in such a child.
const Api& api();

// Throws std::bad_alloc for exhausted memory, and BackendError for any other failure.
void check(cl_int status, std::string_view doing);

// One answer of a clGet...Info function, whose leading arguments are `about`.
template <class T, class Query, class... About>
T ask(Query query, About... about) {
  constexpr const char* kDoing = "asking the driver about an object";
  T value{};
  if constexpr (std::is_same_v<T, std::string>) {
    size_t size = 0;
    check(query(about..., 0, nullptr, &size), kDoing);
    value.resize(size);
    check(query(about..., size, value.data(), nullptr), kDoing);
    return value.c_str();  // NOLINT(readability-redundant-string-cstr): drops the terminator
  } else {
    check(query(about..., sizeof(T), &value, nullptr), kDoing);  // NOLINT(bugprone-sizeof-expression)
    return value;
  }
}

struct Release {
  void operator()(cl_program program) const { call(&Api::ReleaseProgram, program); }
  void operator()(cl_kernel kernel) const { call(&Api::ReleaseKernel, kernel); }
  void operator()(cl_event event) const { call(&Api::ReleaseEvent, event); }
  void operator()(cl_command_queue queue) const { call(&Api::ReleaseCommandQueue, queue); }
  void operator()(cl_mem memory) const { call(&Api::ReleaseMemObject, memory); }

 private:
  static void call(auto release, auto handle) {
    if (!is_forked_child()) (api().*release)(handle);
  }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

}  // namespace seqkern::opencl
