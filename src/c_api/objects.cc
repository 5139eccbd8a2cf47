// Views, contexts, buffers, and what all plans have.
#include <algorithm>

#include "c_api/plan.h"
#include "seqkern/opencl.h"

struct seqkern_opencl_buffer {
  seqkern::OpenClBuffer buffer;
};

namespace seqkern::c_api {
namespace {

seqkern_status write_view(const Reader& read, const seqkern_tensor* tensor, seqkern_tensor* result,
                          const auto& layout_from) {
  return guarded([&] {
    const Layout layout = layout_from(read.tensor("tensor", tensor));
    seqkern_tensor view{tensor->data, tensor->dtype, layout.rank(), tensor->on_host, {}, {}};
    std::ranges::copy(layout.shape, view.shape);
    std::ranges::copy(layout.strides, view.strides);
    required(read.check, "result", result) = view;
  });
}

CpuOptions cpu_options(const seqkern_cpu_options& given) {
  CpuOptions options{.threads = given.threads};
  if (given.max_isa) options.max_isa = parse_cpu_isa(given.max_isa);
  if (given.parallel_for) {
    options.parallel_for = [given](int count, void (*body)(void*, int), void* closure) {
      given.parallel_for(given.pool, count, body, closure);
    };
  }
  return options;
}

}  // namespace
}  // namespace seqkern::c_api

using namespace seqkern;
using namespace seqkern::c_api;

seqkern_status seqkern_tensor_dense(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                                    seqkern_tensor* result) {
  const Reader read{{"tensor_dense"}};
  const seqkern_tensor scalar{data, dtype, 0, 0, {}, {}};
  return write_view(read, &scalar, result, [&](const Layout& from) {
    return Layout::dense(from.dtype, read.dims("shape", rank, shape));
  });
}

seqkern_status seqkern_tensor_reshape(const seqkern_tensor* tensor, int32_t rank, const int64_t* shape,
                                      seqkern_tensor* result) {
  const Reader read{{"reshape"}};
  return write_view(read, tensor, result,
                    [&](const Layout& from) { return from.reshape(read.dims("shape", rank, shape)); });
}

seqkern_status seqkern_tensor_permute(const seqkern_tensor* tensor, int32_t rank, const int64_t* axes,
                                      seqkern_tensor* result) {
  const Reader read{{"permute"}};
  return write_view(read, tensor, result,
                    [&](const Layout& from) { return from.permute(read.dims("axes", rank, axes)); });
}

seqkern_status seqkern_context_create_cpu(const seqkern_cpu_options* options, seqkern_context** context) {
  const Reader read{{"context_create_cpu"}};
  return create_handle(read.check, "context", context, [&] {
    return seqkern_context{
        Context::cpu(options ? cpu_options(read.sized("options", options)) : CpuOptions{})};
  });
}

seqkern_status seqkern_context_create_cuda(int32_t device, void* stream, seqkern_context** context) {
  return create_handle({"context_create_cuda"}, "context", context, [&] {
    return seqkern_context{Context::cuda(device, static_cast<CudaStream>(stream))};
  });
}

seqkern_status seqkern_context_create_opencl(void* queue, seqkern_context** context) {
  return create_handle({"context_create_opencl"}, "context", context,
                       [&] { return seqkern_context{Context::opencl(static_cast<OpenClQueue>(queue))}; });
}

void seqkern_context_destroy(seqkern_context* context) { delete context; }

seqkern_status seqkern_opencl_buffer_create(void* queue, void* memory, seqkern_opencl_buffer** buffer) {
  return create_handle({"opencl_buffer_create"}, "buffer", buffer, [&] {
    return seqkern_opencl_buffer{
        OpenClBuffer::wrap(static_cast<OpenClQueue>(queue), static_cast<OpenClMemory>(memory))};
  });
}

void* seqkern_opencl_buffer_data(const seqkern_opencl_buffer* buffer) {
  return buffer ? buffer->buffer.data() : nullptr;
}

void seqkern_opencl_buffer_destroy(seqkern_opencl_buffer* buffer) { delete buffer; }

size_t seqkern_plan_workspace_size(const seqkern_plan* plan) { return plan ? plan->workspace_size : 0; }

size_t seqkern_plan_workspace_alignment(const seqkern_plan* plan) {
  return plan ? plan->workspace_alignment : 1;
}

const char* seqkern_plan_kernel_name(const seqkern_plan* plan) {
  return plan ? plan->kernel_name.c_str() : "";
}

void seqkern_plan_destroy(seqkern_plan* plan) { delete plan; }
