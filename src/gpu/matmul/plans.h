// How the two kernels that CUDA and OpenCL both have divide a product. Their Work structs, like MatmulLoops,
// have only 64-bit fields.
#pragma once

#include <cstdint>

#include "gpu/matmul/loops.h"

namespace seqkern::gpu::matmul {

// Most kernels read and write four neighbouring elements at a time.
inline constexpr int kQuad = 4;

// How an operand is read: its quads run along k, or else along m or n.
struct QuadReading {
  int64_t quad_stride;  // From a quad to the one beside it.
  int64_t element_stride;
  int64_t along_depth;
  int64_t by_vectors;
};

struct QuadAccess {
  QuadReading x;
  QuadReading y;
  int64_t stores_vectors;

  QuadAccess(const MatmulProblem& problem, const MatmulLoops& loops, const DepthSplit& split);
};

// The direct kernel: a thread sums 4 x 4 results, or 1 x 4, straight from global memory, in steps of four
// terms. That suits products that read little twice: those with a vector, and batches of tiny matrices.
struct DirectPlan {
  // Groups of threads are numbered by part of the sum, batch, rows and columns.
  struct Work {
    int64_t lane_bits;  // A group's 2^lane_bits threads share their sums, step by step.
    LoopSize column_quads;
    LoopSize row_quads;
    LoopSize batches;
    LoopSize k_steps;
    int64_t steps;
    int64_t groups;
    QuadAccess access;
  };

  MatmulProblem problem;  // The given one, or its transpose.
  MatmulLoops loops;      // Shared axes are batches.
  int lanes;
  int64_t steps;
  DepthSplit split;

  DirectPlan(const MatmulProblem& given, int multiprocessors);

  Work work() const;

 private:
  int64_t groups_in_part() const;
};

// Whether a product would leave most of any tile empty.
bool is_very_small(const MatmulLoops& loops);
bool is_thin(const MatmulLoops& loops);

// The tiled kernel: a block computes a square tile of the folded rows and columns.
struct TiledPlan {
  // Neighbouring blocks go down this many tiles before they go right, to share operands in the cache.
  static constexpr int kBandTiles = 16;

  // Blocks are numbered by part of the sum, batch and tile.
  struct Work {
    int64_t row_tiles;
    int64_t column_tiles;
    LoopSize tiles;
    LoopSize batches;
    int64_t steps;
  };

  MatmulLoops loops;
  int side;
  int64_t steps;
  DepthSplit split;

  // `blocks` fill the device.
  TiledPlan(const MatmulLoops& folded, int tile_side, int step_terms, int64_t blocks);

  Work work() const;
  int64_t count_blocks() const;
};

// Whether tiles of 128 are faster than tiles of 64.
bool prefers_large_tiles(const MatmulLoops& loops, int multiprocessors);

// The kernel that adds the parts of a split or of a MatmulPartsProblem. A group of lanes shares a result.
struct PartsWork {
  int64_t parts;
  int64_t lanes;
  int64_t results;
  LoopSize rows;
  LoopSize columns;
  int64_t is_first;
  int64_t is_last;

  PartsWork(const MatmulLoops& loops, const MatmulPartsProblem& problem, int most_lanes);
};

}  // namespace seqkern::gpu::matmul
