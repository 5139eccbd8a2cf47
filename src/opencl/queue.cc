#include "opencl/queue.h"

#include <cstring>
#include <vector>

#include "opencl/addresses.h"
#include "opencl/program_cache.h"

namespace seqkern::opencl {
namespace {

void CL_CALLBACK free_copy(cl_event /*event*/, cl_int /*status*/, void* copy) {
  delete[] static_cast<std::byte*>(copy);
}

template <class T, class ValueAt>
void send_values(const Queue& queue, void* room, int64_t count, ValueAt value_at) {
  std::vector<T> values(count);
  for (int64_t index = 0; index < count; ++index) values[index] = static_cast<T>(value_at(index));
  queue.send(room, values.data(), count * sizeof(T));
}

}  // namespace

Queue::Queue(OpenClQueue handle, const OpenClOptions& options)
    : handle_(handle),
      device_(device_info(opencl_device_of(handle), options)),
      programs_(ProgramCache::of(handle)) {
  const auto properties =
      ask<cl_command_queue_properties>(api().GetCommandQueueInfo, handle, CL_QUEUE_PROPERTIES);
  kCheck.value((properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) == 0,
               "the queue is out of order, expected an in-order one");
  check(api().RetainCommandQueue(handle), "retaining the queue");
}

Queue::~Queue() {
  programs_.reset();  // While the queue still keeps their context alive.
  Release{}(handle_);
}

void Queue::enqueue(const Program& program, const char* kernel_name, Grid grid,
                    const std::function<void(ArgumentList&)>& add_arguments) const {
  if (grid.groups == 0) return;
  if (grid.group_size > device_.max_group_size) {
    kCheck.fail<BackendError>(kernel_name, " needs groups of ", grid.group_size, " work-items, but ",
                              device_.name, " allows ", device_.max_group_size);
  }
  ProgramCache::Entry& entry = programs_->find(program, device_, kernel_name);
  const std::lock_guard lock(entry.mutex);
  const cl_kernel kernel = entry.kernel.get();
  ArgumentList arguments(programs_->context(), kernel, kernel_name);
  add_arguments(arguments);
  // A GPU's driver checks this itself, and counts bytes of its own into the figure.
  if (!device_.is_gpu) {
    const auto bytes =
        ask<cl_ulong>(api().GetKernelWorkGroupInfo, kernel, programs_->device(), CL_KERNEL_LOCAL_MEM_SIZE);
    if (bytes > static_cast<cl_ulong>(device_.local_memory)) {
      kCheck.fail<BackendError>(kernel_name, " needs ", bytes, " bytes of local memory, but ", device_.name,
                                " has ", device_.local_memory);
    }
  }
  const auto group_size = static_cast<size_t>(grid.group_size);
  const size_t items = grid.groups * group_size;
  const cl_int status =
      api().EnqueueNDRangeKernel(handle_, kernel, 1, nullptr, &items, &group_size, 0, nullptr, nullptr);
  if (status != CL_SUCCESS) check(status, std::string("launching ") + kernel_name + program.macros());
}

void Queue::send(void* destination, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  auto copy = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::memcpy(copy.get(), source, bytes);
  const Location to = locate(destination);
  cl_event event = nullptr;
  check(api().EnqueueWriteBuffer(handle_, to.memory, CL_FALSE, to.offset, bytes, copy.get(), 0, nullptr,
                                 &event),
        "copying to the device");
  const Owned<cl_event> written(event);
  check(api().SetEventCallback(event, CL_COMPLETE, free_copy, copy.release()), "copying to the device");
}

VectorView Queue::send(void* room, const VectorView& vector, int64_t count) const {
  if (!vector || !vector.on_host) return vector;
  const bool repeats = vector.stride == 0 && count > 0;
  if (repeats) count = 1;
  const bool floating = is_floating(vector.dtype);
  if (floating) {
    send_values<float>(*this, room, count, [&](int64_t index) { return vector.real(index); });
  } else {
    send_values<int64_t>(*this, room, count, [&](int64_t index) { return vector.integer(index); });
  }
  return {room, floating ? DType::kF32 : DType::kI64, false, repeats ? 0 : 1};
}

void Queue::read(void* destination, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  const Location from = locate(source);
  check(api().EnqueueReadBuffer(handle_, from.memory, CL_TRUE, from.offset, bytes, destination, 0, nullptr,
                                nullptr),
        "copying to the host");
}

bool Queue::holds(const void* data, const Layout& layout) const {
  int64_t begin = 0;
  int64_t end = size_of(layout.dtype);
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const int64_t reach = (layout.size(axis) - 1) * layout.strides[axis] * size_of(layout.dtype);
    (reach < 0 ? begin : end) += reach;
  }
  return is_inside_buffer(programs_->context(), data, begin, end);
}

}  // namespace seqkern::opencl
