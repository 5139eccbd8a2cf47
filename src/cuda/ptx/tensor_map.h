// Describes a HeadsView to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/views.h"

namespace seqkern::cuda::ptx {

// The width of a box, which is one row of the 128-byte swizzle.
inline constexpr int kSwizzleBytes = 128;

struct HeadsShape {
  int64_t batch;
  int64_t heads;
  int64_t tokens;
  int64_t channels;
};

// Must reach a kernel inside a __grid_constant__ parameter.
struct TensorMap {
  CUtensorMap descriptor;
  // Loads multiply their coordinates by these: 0 where the view broadcasts, else 1.
  int batch_step;
  int head_step;
  int batch_shift;  // With `lap`, for a map that starts before its view: see make_tensor_map.
  int lap;
};

// Whether TMA can address the view: adjacent channels, rows that start on 16 bytes, no reversed dimension,
// and no broadcast but over the batch and the heads.
bool tma_can_address(const ConstHeadsView& view, const HeadsShape& shape);

// A map whose box is `box_tokens` (at most 256) swizzled rows of kSwizzleBytes. Needs tma_can_address. Its
// item 0 lies `items_before` batch strides before the view's, and the caller must keep out of what is there.
TensorMap make_tensor_map(const ConstHeadsView& view, const HeadsShape& shape, int box_tokens,
                          int64_t items_before = 0);

}  // namespace seqkern::cuda::ptx
