// How C++ values become a kernel's arguments. prelude/arguments.cl has the other side:
//
//   any pointer, or nullptr     BUFFER(name) or READ_ONLY(name)
//   Scalar<T>                   SCALAR(T, name)
//   Dropout                     DROPOUT(name)
//   VectorView on the device    VECTOR(name)
//   HeadsView, ConstHeadsView   HEADS(name)
//   LocalMemory                 local T* name
//   DType, bool                 int name
//   a number or a plain struct  the same, by value
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/views.h"
#include "seqkern/dropout.h"

struct _cl_context;
struct _cl_kernel;

namespace seqkern::opencl {

struct LocalMemory {
  int64_t bytes;
};

class ArgumentList {
 public:
  ArgumentList(_cl_context* context, _cl_kernel* kernel, const char* kernel_name)
      : context_(context), kernel_(kernel), kernel_name_(kernel_name) {}

  template <class T>
  void add(const T& value) {
    if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
      add(add_buffer(value));
    } else if constexpr (std::is_same_v<T, DType> || std::is_same_v<T, bool>) {
      add(static_cast<int32_t>(value));
    } else {
      static_assert(std::is_trivially_copyable_v<T>);
      add_bytes(&value, sizeof(T));
    }
  }

  template <class T>
  void add(const Scalar<T>& scalar) {
    check_scalar(scalar.address, sizeof(T));
    add(scalar.address);
    add(scalar.value);
  }

  template <class Void>
  void add(const BasicHeadsView<Void>& view) {
    const int64_t layout[] = {add_start(view.data, view.dtype), view.batch_stride, view.head_stride,
                              view.token_stride, view.channel_stride};
    add_bytes(layout, sizeof(layout));
  }

  void add(const Dropout& dropout);
  void add(const VectorView& vector);
  void add(LocalMemory memory) { add_bytes(nullptr, memory.bytes); }

 private:
  // Returns the address's offset in the buffer. That of an empty tensor may stand for none, and gives null.
  int64_t add_buffer(const void* address);
  // As add_buffer, with the type in a byte below the offset.
  int64_t add_start(const void* address, DType dtype) {
    return add_buffer(address) << 8 | static_cast<int64_t>(dtype);
  }
  void add_bytes(const void* value, size_t size);
  void check_scalar(const void* address, int64_t size) const;

  _cl_context* context_;
  _cl_kernel* kernel_;
  const char* kernel_name_;
  unsigned count_ = 0;
};

}  // namespace seqkern::opencl
