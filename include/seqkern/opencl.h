// Devices, options and memory of the OpenCL back end. Needs no OpenCL header, and is there in every build.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "seqkern/export.h"

struct _cl_command_queue;
struct _cl_mem;

namespace seqkern {

/// The same types as cl_command_queue and cl_mem.
using OpenClQueue = _cl_command_queue*;
using OpenClMemory = _cl_mem*;

/// Caps on the device's limits, to run the kernels as a smaller device would. Either one also turns off what
/// is particular to a vendor.
struct OpenClOptions {
  static constexpr int kLeastGroupSize = 64;
  static constexpr int kLeastLocalMemory = 16384;

  std::optional<int> max_group_size = {};    ///< In work-items.
  std::optional<int> max_local_memory = {};  ///< In bytes.

  bool operator==(const OpenClOptions&) const = default;
};

struct OpenClDevice {
  int index;
  std::string name;
  std::string platform;
  bool is_gpu;
  bool has_f64;
  int compute_units;
  int max_group_size;
  int local_memory;  ///< In bytes, as are the next two.
  size_t max_buffer;
  size_t memory;
};

/// The devices of all platforms that can compile OpenCL C 1.2, GPUs first: none without a loader or a driver,
/// or in a build without OpenCL.
SEQKERN_API std::vector<OpenClDevice> opencl_devices();

/// seqkern's own queue on one of opencl_devices(). It and its compiled kernels last as long as the process.
SEQKERN_API OpenClQueue opencl_queue(int device = 0);

/// The index in opencl_devices() of a queue's device.
SEQKERN_API int opencl_device_of(OpenClQueue queue);

/// Waits until all work on the queue is done.
SEQKERN_API void opencl_synchronize(OpenClQueue queue);

/// Gives an OpenCL buffer an address, for tensors, workspaces and scalars. The address stands in for the
/// buffer: it may be offset, but not read or written through. Work that is queued outlives the OpenClBuffer.
class SEQKERN_API OpenClBuffer {
 public:
  /// A new buffer in the context of `queue`, which must outlive it.
  OpenClBuffer(OpenClQueue queue, size_t size);

  /// The caller's own buffer or sub-buffer, which it retains.
  static OpenClBuffer wrap(OpenClQueue queue, OpenClMemory memory);

  OpenClBuffer(OpenClBuffer&& other) noexcept;
  OpenClBuffer& operator=(OpenClBuffer other) noexcept;
  ~OpenClBuffer();

  /// Both are null for size 0.
  void* data() const { return data_; }
  OpenClMemory memory() const { return memory_; }
  size_t size() const { return size_; }

  /// Each copies size() bytes from or to the host, and waits for the queue.
  void upload(const void* source) const;
  void download(void* destination) const;

 private:
  OpenClQueue queue_;
  OpenClMemory memory_ = nullptr;
  size_t size_;
  void* data_ = nullptr;
};

}  // namespace seqkern
