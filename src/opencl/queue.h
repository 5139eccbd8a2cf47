// All that a launcher needs: the device's limits, launches, and a way for host values to the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "backend/kernel.h"
#include "core/views.h"
#include "opencl/arguments.h"
#include "opencl/device.h"
#include "opencl/program.h"

namespace seqkern::opencl {

class ProgramCache;

// One-dimensional. Nothing is launched for no groups.
struct Grid {
  int64_t groups;
  int group_size;
};

// Threads may share it. Only `read` waits for the device.
class Queue {
 public:
  Queue(OpenClQueue handle, const OpenClOptions& options);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  OpenClQueue handle() const { return handle_; }
  const DeviceInfo& device() const { return device_; }

  template <class... Values>
  void launch(const Program& program, const char* kernel_name, Grid grid, const Values&... values) const {
    enqueue(program, kernel_name, grid, [&](ArgumentList& list) { (list.add(values), ...); });
  }

  // Copies host values to the device. They may be changed or freed as soon as this returns.
  void send(void* destination, const void* source, size_t bytes) const;

  // Returns `vector` if it is absent or on the device. Otherwise sends `count` of its values to `room`, as
  // int64 or f32, and returns a view of them. `room` takes 8 bytes a value.
  VectorView send(void* room, const VectorView& vector, int64_t count) const;

  void read(void* destination, const void* source, size_t bytes) const;

  // Whether all of a tensor is inside one buffer of this queue's context.
  bool holds(const void* data, const Layout& layout) const;

 private:
  void enqueue(const Program& program, const char* kernel_name, Grid grid,
               const std::function<void(ArgumentList&)>& add_arguments) const;

  OpenClQueue handle_;
  DeviceInfo device_;
  std::shared_ptr<ProgramCache> programs_;
};

// For the `run` of a Kernel that this back end chose.
const Queue& queue_of(const Backend& backend);

}  // namespace seqkern::opencl
