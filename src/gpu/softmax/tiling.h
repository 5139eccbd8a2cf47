// How the GPU back ends spread a softmax over groups of threads.
//
// A thread moves vectors of `width` elements. A tile is the rows of one group, whose threads form a grid of
// row lanes by axis lanes. Axis lane a takes vectors a, a + axis_lanes and so on of its row, one per step. A
// long row is cut into parts, with a group for each.
#pragma once

#include <cstdint>

#include "backend/softmax_geometry.h"
#include "core/inline.h"

namespace seqkern::gpu {

struct SoftmaxTiling {
  // A vector holds one position of `width` neighbouring rows, and is aligned and whole in every tensor.
  // Otherwise it holds `span` positions of one row.
  bool across = false;
  bool rows_first = false;  // Neighbouring threads take neighbouring rows, not neighbouring vectors of a row.
  // The vectors of a row start up to so many positions early, where those of the result are aligned. One less
  // than a power of two.
  uint8_t most_early = 0;
  uint8_t width = 1;
  int advance = 0;    // How far a step moves along the axis's first dimension, or 0 if that varies.
  int span_bits = 0;  // These three are base-2 logarithms.
  int row_lane_bits = 0;
  int axis_lane_bits = 0;
  int64_t vectors = 0;  // Of a row, at most.
  int64_t tiles = 0;
  int64_t parts = 1;
  int64_t steps = 0;  // Of a part.

  SEQKERN_INLINE int threads() const { return 1 << (row_lane_bits + axis_lane_bits); }
  SEQKERN_INLINE int tile_rows() const { return (across ? width : 1) << row_lane_bits; }
  SEQKERN_INLINE int step_bits() const { return span_bits + axis_lane_bits; }  // Of the positions in a step.

  // Cuts the rows into at most so many parts of equal steps.
  void cut(int64_t most_parts);
};

// What suits a device and a kernel. All but `busy_threads` are powers of two.
struct SoftmaxTilingGoals {
  int width;
  int steps;             // Per thread, until a row has all the lanes that it can get.
  int threads;           // Per group, unless a row needs more.
  int max_threads;       // Per group.
  int64_t busy_threads;  // Problems that would have fewer threads in all take fewer steps.
  int lone_vectors = 1;  // A row of up to so many may be one thread's. More lanes make better accesses.
};

// The positions in a step of the axis's first dimension: 1 unless it is blocked.
inline int64_t block_length(const SoftmaxGeometry& geometry) {
  return geometry.padded_length / geometry.dimensions[geometry.row_rank].size;
}

// Whether aligned tensors consist of aligned vectors without padding: along the rows, or across them.
bool has_whole_rows(const SoftmaxGeometry& geometry, int width);
bool has_whole_columns(const SoftmaxGeometry& geometry, int width);

// Rows are left in one part. `aligned` says that the source, gradient and result start on a whole vector.
SoftmaxTiling tile_softmax(const SoftmaxGeometry& geometry, bool aligned, const SoftmaxTilingGoals& goals);

}  // namespace seqkern::gpu
