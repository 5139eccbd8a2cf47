#include "opencl/arguments.h"

#include "opencl/addresses.h"

namespace seqkern::opencl {

void ArgumentList::add(const Dropout& dropout) {
  add(dropout.p);
  add(dropout.seed);
  add(dropout.offset);
}

void ArgumentList::add(const VectorView& vector) {
  const int64_t layout[] = {add_start(vector.data, vector.dtype), vector.stride};
  add_bytes(layout, sizeof(layout));
}

int64_t ArgumentList::add_buffer(const void* address) {
  const Location location = locate(address);
  add_bytes(&location.memory, sizeof(cl_mem));
  return location.offset;
}

void ArgumentList::add_bytes(const void* value, size_t size) {
  const cl_int status = api().SetKernelArg(kernel_, count_, size, value);
  if (status != CL_SUCCESS)
    check(status, "setting argument " + std::to_string(count_) + " of " + kernel_name_);
  ++count_;
}

void ArgumentList::check_scalar(const void* address, int64_t size) const {
  if (!address) return;
  kCheck.value(is_inside_buffer(context_, address, 0, size) && locate(address).offset % size == 0,
               "a scale or a value of dropout is not an aligned element of a buffer of the queue's context");
}

}  // namespace seqkern::opencl
