#include <utility>

#include "opencl/addresses.h"
#include "opencl/device.h"

namespace seqkern {

using opencl::api;
using opencl::ask;
using opencl::check;

// NOLINTNEXTLINE(misc-no-recursion): wrap makes an empty one
OpenClBuffer::OpenClBuffer(OpenClQueue queue, size_t size) : queue_(queue), size_(size) {
  if (size == 0) return;
  const opencl::DeviceInfo device = opencl::device_info(opencl_device_of(queue));
  if (size > device.max_buffer) {
    opencl::kCheck.fail<BackendError>("a buffer of ", size, " bytes is needed, but ", device.name,
                                      " allows at most ", device.max_buffer,
                                      " in one (CL_DEVICE_MAX_MEM_ALLOC_SIZE)");
  }
  const auto context = ask<cl_context>(api().GetCommandQueueInfo, queue, CL_QUEUE_CONTEXT);
  cl_int status = CL_SUCCESS;
  const opencl::Owned<cl_mem> memory(api().CreateBuffer(context, CL_MEM_READ_WRITE, size, nullptr, &status));
  check(status, "making a buffer");
  *this = wrap(queue, memory.get());
}

// NOLINTNEXTLINE(misc-no-recursion)
OpenClBuffer OpenClBuffer::wrap(OpenClQueue queue, OpenClMemory memory) {
  OpenClBuffer buffer(queue, 0);
  if (!memory) return buffer;
  buffer.size_ = ask<size_t>(api().GetMemObjectInfo, memory, CL_MEM_SIZE);
  buffer.data_ = opencl::give_address(memory);
  buffer.memory_ = memory;
  api().RetainMemObject(memory);
  return buffer;
}

OpenClBuffer::OpenClBuffer(OpenClBuffer&& other) noexcept
    : queue_(other.queue_),
      memory_(std::exchange(other.memory_, nullptr)),
      size_(std::exchange(other.size_, 0)),
      data_(std::exchange(other.data_, nullptr)) {}

OpenClBuffer& OpenClBuffer::operator=(OpenClBuffer other) noexcept {
  std::swap(queue_, other.queue_);
  std::swap(memory_, other.memory_);
  std::swap(size_, other.size_);
  std::swap(data_, other.data_);
  return *this;
}

OpenClBuffer::~OpenClBuffer() {
  if (!memory_) return;
  opencl::forget_address(data_, size_);
  opencl::Release{}(memory_);
}

void OpenClBuffer::upload(const void* source) const {
  if (!memory_) return;
  check(api().EnqueueWriteBuffer(queue_, memory_, CL_TRUE, 0, size_, source, 0, nullptr, nullptr),
        "copying to the device");
}

void OpenClBuffer::download(void* destination) const {
  if (!memory_) return;
  check(api().EnqueueReadBuffer(queue_, memory_, CL_TRUE, 0, size_, destination, 0, nullptr, nullptr),
        "copying to the host");
}

}  // namespace seqkern
