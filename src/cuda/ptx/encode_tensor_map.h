#pragma once

#include <cuda.h>

#include <span>

#include "core/views.h"

namespace seqkern::cuda::ptx {

// A map of up to five dimensions, innermost first, whose box is `box_rows` swizzled rows of kSwizzleBytes.
// `strides` are in bytes, and start with the second dimension.
CUtensorMap encode_tensor_map(const void* data, DType dtype, std::span<const cuuint64_t> sizes,
                              std::span<const cuuint64_t> strides, int box_rows);

}  // namespace seqkern::cuda::ptx
