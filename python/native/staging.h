// Device copies of the host arrays of a call that was asked to run on a device.
#pragma once

#include <deque>
#include <variant>

#include "core/checker.h"
#include "seqkern/cuda.h"
#include "seqkern/opencl.h"
#include "seqkern/tensor.h"

namespace seqkern::python {

// Memory on the default stream of a CUDA device, or on seqkern's own queue of an OpenCL one.
class DeviceBuffer {
 public:
  DeviceBuffer(Device device, size_t size);

  void* data() const {
    return std::visit([](const auto& own) { return own.data(); }, buffer_);
  }
  size_t size() const {
    return std::visit([](const auto& own) { return own.size(); }, buffer_);
  }
  void upload(const void* source) const {
    std::visit([&](const auto& own) { own.upload(source); }, buffer_);
  }
  void download(void* destination) const {
    std::visit([&](const auto& own) { own.download(destination); }, buffer_);
  }

 private:
  using Either = std::variant<CudaBuffer, OpenClBuffer>;

  Either buffer_;
};

struct OutputUse {
  bool may_be_input = false;  // The operator can run in place.
  bool is_read = false;       // It reads what the output held before.
};

class Staging {
 public:
  Staging(const Checker& check, Device device) : check_(check), device_(device) {}

  // Each returns the tensor's stand-in on the device. All inputs come before the outputs.
  Tensor add_input(const char* name, const Tensor& host);
  Tensor add_output(const char* name, const Tensor& host, OutputUse use);

  void upload_inputs() const;
  void download_outputs() const;

 private:
  struct Copy {
    const char* name;
    Tensor host;
    bool is_output;
    bool is_read = false;  // For an output.
    DeviceBuffer buffer;

    Copy(const char* label, const Tensor& tensor, bool written, Device device, size_t size)
        : name(label), host(tensor), is_output(written), buffer(device, size) {}
  };

  Checker check_;
  Device device_;
  std::deque<Copy> copies_;
};

}  // namespace seqkern::python
