// OpenCL 1.2 has no device pointers, so each buffer in use gets a range of addresses that no memory has.
// Everything above the back end offsets and compares them like any others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "opencl/api.h"

namespace seqkern::opencl {

// The widest load or store of any kernel.
inline constexpr size_t kKernelAlignment = 16;

struct Location {
  cl_mem memory = nullptr;  // Null for an address that stands for nothing.
  int64_t offset = 0;
};

// Counted: a buffer keeps its address until it has been forgotten as often as it was given one. A sub-buffer
// lies inside its parent, so that overlaps are found.
void* give_address(cl_mem memory);
void forget_address(const void* address, size_t size) noexcept;

Location locate(const void* address);

// Whether the bytes [begin, end) from `address` are inside one buffer or sub-buffer of `context`.
bool is_inside_buffer(cl_context context, const void* address, int64_t begin, int64_t end);

}  // namespace seqkern::opencl
