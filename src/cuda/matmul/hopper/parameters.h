// What the Hopper matmul kernel is told.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/divisor.h"
#include "cuda/matmul/product.h"

namespace seqkern::cuda::matmul::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kStepBytes = 128;
// An operand's box is 128 bytes of this many lines, or for 16 bits also these lines of 64 terms.
inline constexpr int kBoxLines = 64;
// out's box is 128 bytes of a warp's rows.
inline constexpr int kWarpRows = 16;
// A tensor map has five dimensions: a matrix, and these.
inline constexpr int kOuterAxes = 3;

// Which nest of MatmulLoops.
enum class Nest : uint8_t { kBatches, kRows, kColumns, kDepth };

struct OuterAxis {
  Nest nest;
  Divisor inside;  // The product of the nest's outer axes within this one.
  Divisor size;
};

struct TensorBoxes {
  CUtensorMap map;
  int steps[kOuterAxes];  // Coordinates are multiplied by these: 0 where the tensor is broadcast, else 1.
  int box_bytes;
  bool along_depth;
};

// Work is numbered by part of the sum, batch, band of rows, column of tiles, and row of tiles within the
// band. The blocks of a cluster take neighbouring rows of tiles, which count as one here.
struct Schedule {
  int cluster_size;
  int count;
  Divisor batches;
  Divisor tiles;  // In a batch.
  Divisor band_tiles;
  Divisor band_height;
  Divisor last_band_height;
  int last_band;
  Divisor m_tiles;
  Divisor n_tiles;
  Divisor k_steps;
  int steps;
};

struct Parameters {
  TensorBoxes x;
  TensorBoxes y;
  TensorBoxes out;
  bool stores_boxes;       // Or else single elements.
  const float* keeps_out;  // As in MatmulProblem. Only with boxes, and one matrix.
  OuterAxis outer[kOuterAxes];
  Schedule schedule;
  Product product;
};

struct NoOptions {};  // Of an epilogue.

// For an epilogue of the caller's. If that `stores`, out's rows are aligned and padded to whole vectors.
Parameters parameters_of_whole_sums(const MatmulProblem& problem, int width, bool stores);

// `width`, the columns of a tile, is 128 or 256.
void launch_kernel(const Queue& queue, const Parameters& parameters, int width);

}  // namespace seqkern::cuda::matmul::hopper
