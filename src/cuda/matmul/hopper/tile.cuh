// A piece of the Hopper matmul's work, and the copies that it makes.
#pragma once

#include "cuda/matmul/hopper/parameters.h"
#include "cuda/ptx/barriers.cuh"

namespace seqkern::cuda::matmul::hopper {

struct Coordinates {
  int outer[kOuterAxes];
};

struct Tile {
  int batch;
  int outer_row;
  int outer_column;
  int m;
  int n;
  int part;
  int first_step;
  int steps;

  __device__ __forceinline__ Tile(const Parameters& parameters, int work, int width) {
    const Schedule& schedule = parameters.schedule;
    const int matrix = work / schedule.tiles;
    const int band = work % schedule.tiles / schedule.band_tiles;
    const int in_band = work % schedule.tiles % schedule.band_tiles;
    const Divisor height = band == schedule.last_band ? schedule.last_band_height : schedule.band_height;
    const int row = (band * schedule.band_height.value() + in_band % height) * schedule.cluster_size +
                    rank_in_cluster(schedule);
    const int column = in_band / height;
    batch = matrix % schedule.batches;
    outer_row = row / schedule.m_tiles;
    outer_column = column / schedule.n_tiles;
    m = row % schedule.m_tiles * kTileRows;
    n = column % schedule.n_tiles * width;
    part = matrix / schedule.batches;
    const int steps_per_part = parameters.product.steps_per_part;
    first_step = part * steps_per_part;
    steps = min(steps_per_part, schedule.steps - first_step);
  }

  // Clusters have one or two blocks.
  __device__ __forceinline__ static int rank_in_cluster(const Schedule& schedule) {
    return blockIdx.x & (schedule.cluster_size - 1);
  }

  __device__ __forceinline__ Coordinates coordinates(const Parameters& parameters, int outer_term) const {
    Coordinates result;
#pragma unroll
    for (int index = 0; index < kOuterAxes; ++index) {
      const OuterAxis& axis = parameters.outer[index];
      const int flat = axis.nest == Nest::kBatches   ? batch
                       : axis.nest == Nest::kRows    ? outer_row
                       : axis.nest == Nest::kColumns ? outer_column
                                                     : outer_term;
      result.outer[index] = flat / axis.inside % axis.size;
    }
    return result;
  }
};

// Calls visit(tile) for each of this block's tiles.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Parameters& parameters, int width, Visit visit) {
  const int shift = parameters.schedule.cluster_size - 1;
#pragma unroll 1
  for (int work = blockIdx.x >> shift; work < parameters.schedule.count; work += gridDim.x >> shift) {
    visit(Tile(parameters, work, width));
  }
}

#define SEQKERN_BOX(along, across)                                               \
  "l"(&tensor.map), "r"(along), "r"(across), "r"(at.outer[0] * tensor.steps[0]), \
      "r"(at.outer[1] * tensor.steps[1]), "r"(at.outer[2] * tensor.steps[2])

// With `to_both`, the box arrives at one address in both blocks of the cluster, and counts on both barriers.
__device__ __forceinline__ void load_box(uint32_t to, const TensorBoxes& tensor, int line, int term,
                                         const Coordinates& at, ptx::Mbarrier& barrier, bool to_both) {
  const int along = tensor.along_depth ? term : line;
  const int across = tensor.along_depth ? line : term;
  if (to_both) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%6], [%0, {%1, %2, %3, %4, %5}], [%7], %8;" ::SEQKERN_BOX(along, across),
        "r"(to), "r"(barrier.address()), "h"(uint16_t{3})
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::SEQKERN_BOX(along, across),
        "r"(to), "r"(barrier.address())
        : "memory");
  }
}

// An addition happens in the level 2 cache, so that no thread waits for the old values.
__device__ __forceinline__ void store_box(const TensorBoxes& tensor, int row, int column,
                                          const Coordinates& at, uint32_t from, bool adds) {
#define SEQKERN_STORE(copy)                                                                               \
  asm volatile(copy ".bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::SEQKERN_BOX(column, row), "r"(from) \
               : "memory")
  if (adds) {
    SEQKERN_STORE("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add");
  } else {
    SEQKERN_STORE("cp.async.bulk.tensor.5d.global.shared::cta");
  }
#undef SEQKERN_STORE
}

#undef SEQKERN_BOX

}  // namespace seqkern::cuda::matmul::hopper
