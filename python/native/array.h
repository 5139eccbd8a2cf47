// Reads Python arrays as tensors, in place.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "core/checker.h"
#include "dlpack.h"
#include "seqkern/cuda.h"
#include "seqkern/tensor.h"

namespace seqkern::python {

namespace nb = nanobind;

// An argument of an operator, with the names that its errors begin with.
struct Named {
  const Checker& check;
  const char* name;
  nb::handle value;

  [[noreturn]] void fail_type(const char* expected) const;
};

// What all arrays of one Python type have in common.
struct ArrayType {
  bool is_numpy = false;
  bool is_pyopencl = false;
  const dlpack::ExchangeApi* exchange = nullptr;
  // The members of its seqkern._libraries.Library.
  nb::object empty;
  nb::object stream;

  // Where the library queues its work on a device, if it tells.
  std::optional<CudaStream> current_stream(Device device) const;
};

// Null for anything but an array.
const ArrayType* find_array_type(nb::handle value);

struct ArrayView {
  Tensor tensor;
  bool writable = true;
  nb::object owner = {};  // Keeps the memory valid, where the array itself does not.
};

// Each throws an error that names the array, for no type or for strides that are not whole elements.
DType known_dtype(const Named& array, std::optional<DType> dtype);
Dims element_strides(const Named& array, DType dtype, const Dims& shape, const Dims& byte_strides);

ArrayView view_numpy(const Named& array);

// Takes no notice of streams.
ArrayView view_by_exchange(const Named& array, const dlpack::ExchangeApi& exchange);

// These ask the array's __dlpack__. With a stream, the array is on a device, and the stream waits for its
// contents.
ArrayView view_by_capsule(const Named& array);
ArrayView view_by_capsule(const Named& array, CudaStream stream);
ArrayView copy_to_host(const Named& array);

Device dlpack_device(const Named& array);

}  // namespace seqkern::python
