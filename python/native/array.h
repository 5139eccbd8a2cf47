// Reads Python arrays as tensors, in place.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "core/checker.h"
#include "dlpack.h"
#include "gil.h"
#include "seqkern/cuda.h"
#include "seqkern/tensor.h"

namespace seqkern::python {

// An argument of an operator, with the names that its errors begin with.
struct Named {
  const Checker& check;
  const char* name;
  nb::handle value;

  [[noreturn]] void fail_type(const char* expected) const;
};

// As in seqkern._types.
enum class Role : uint8_t { kPlain, kJaxArray, kJaxTracer, kSlot, kOutline };

// A name from a module. The reference is never given up, so that a static variable may keep it.
nb::handle imported(const char* module, const char* name);

// What all arrays of one Python type have in common.
struct ArrayType {
  bool is_numpy = false;
  bool is_pyopencl = false;
  const dlpack::ExchangeApi* exchange = nullptr;
  // The members of its seqkern._types.Library.
  nb::object empty;
  nb::object copy;
  nb::object stream;
  nb::object admit;
  bool is_subclass = false;
  Role role = Role::kPlain;
  nb::object allocators;

  bool is_tensor() const { return !admit.is_none(); }
  bool is_slot() const { return role == Role::kSlot || role == Role::kOutline; }

  // Where the library queues its work on a device, if it tells.
  std::optional<CudaStream> current_stream(Device device) const;
};

// Null for anything but an array.
const ArrayType* find_array_type(nb::handle value);

struct ArrayView {
  Tensor tensor;
  bool writable = true;
  nb::object owner = {};          // Keeps the memory valid, where the array itself does not.
  bool has_whole_strides = true;  // If not, the tensor's are rounded.

  // From a tensor whose strides count bytes.
  static ArrayView of_bytes(const Tensor& tensor, bool writable);

  bool is_aligned() const {
    const bool is_on_element = (reinterpret_cast<uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) == 0;
    return (is_on_element && has_whole_strides) || tensor.empty();
  }
};

// Throws an error that names the array if there is no type.
DType known_dtype(const Named& array, std::optional<DType> dtype);

ArrayView view_numpy(const Named& array);

// Takes no notice of streams.
ArrayView view_by_exchange(const Named& array, const dlpack::ExchangeApi& exchange);

// These ask the array's __dlpack__. A stream is given for an array on a device, and waits for its contents.
ArrayView view_by_capsule(const Named& array);
ArrayView view_by_capsule(const Named& array, CudaStream stream);
ArrayView copy_to_host(const Named& array);

Device dlpack_device(const Named& array);

// That of a seqkern._jax.slots.Slot, whose DLPack export has only its address to tell.
Layout layout_of_slot(const Named& slot, Device device);

}  // namespace seqkern::python
