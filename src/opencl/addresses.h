// OpenCL 1.2 has no device pointers, so each buffer in use gets a range of addresses that no memory has.
// Everything above the back end offsets and compares them like any others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "opencl/api.h"

namespace seqkern::opencl {

struct Location {
  cl_mem memory = nullptr;  // Null for an address that stands for nothing.
  int64_t offset = 0;
  int64_t size = 0;  // Of the whole buffer.
  cl_context context = nullptr;
};

// Counted: a buffer keeps its address until it has been forgotten as often as it was given one. A sub-buffer
// lies inside its parent, so that overlaps are found.
void* give_address(cl_mem memory);
void forget_address(const void* address) noexcept;

Location locate(const void* address);

}  // namespace seqkern::opencl
