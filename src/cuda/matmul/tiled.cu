// The tiled kernel of gpu/matmul/plans.h. A block looks up each of its rows and columns once, in a table of
// addresses, so that no stride or number of axes is awkward.
#include "cuda/matmul/families.h"
#include "cuda/matmul/tiled_sums.cuh"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kBandTiles = TiledPlan::kBandTiles;

// On a multiprocessor.
SEQKERN_INLINE constexpr int blocks_at_once(int side) { return side == 64 ? 4 : 2; }

struct Work : TiledPlan::Work {
  TileReading x;
  TileReading y;
  bool stores_vectors;
};

// Where a row or column lies in out and in the scales.
struct alignas(16) ResultPlace {
  int64_t out;
  int64_t scale;
};

template <class T, int kSide>
struct Storage {
  // As many as the sums take room for.
  static constexpr int kStages = sizeof(T) == 4 ? 3 : 2;

  union {
    struct {
      OperandTile<T, kSide> x;
      OperandTile<T, kSide> y;
    } stages[kStages];
    SumOf<T> sums[kSide][kSide + 8];
  };
  const T* x_starts[kSide];
  const T* y_starts[kSide];
  ResultPlace rows[kSide];
};

template <class T, int kSide>
__global__ void __launch_bounds__(kTiledThreads, blocks_at_once(kSide))
    tiled_kernel(const __grid_constant__ Product product, const __grid_constant__ Work work) {
  using Tile = OperandTile<T, kSide>;
  constexpr int kStages = Storage<T, kSide>::kStages;
  extern __shared__ __align__(16) unsigned char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<T, kSide>*>(shared_memory);
  const MatmulLoops& loops = product.loops;

  int64_t index = blockIdx.x;
  const unsigned tile = take_place(index, work.tiles);
  const LoopOffsets origin = offsets_in(loops, loops.batches, take_place(index, work.batches));
  const int64_t part = index;
  const unsigned band_size = lesser(kBandTiles, work.row_tiles) * work.column_tiles;
  const unsigned band = tile / band_size * kBandTiles;
  const unsigned band_height = lesser(work.row_tiles - band, kBandTiles);
  const int64_t first_row = int64_t{band + tile % band_size % band_height} * kSide;
  const int64_t first_column = int64_t{tile % band_size / band_height} * kSide;
  const int rows = lesser(loops.rows.count - first_row, kSide);
  const int columns = lesser(loops.columns.count - first_column, kSide);

  const int line = threadIdx.x % kSide;
  if (threadIdx.x < kSide) {
    const LoopOffsets at = origin + offsets_in(loops, loops.rows, first_row + (line < rows ? line : 0));
    storage.x_starts[line] = static_cast<const T*>(product.x) + at.x;
    storage.rows[line] = {at.out + part * product.part_stride, at.scale};
  } else if (threadIdx.x < 2 * kSide) {
    const LoopOffsets at =
        origin + offsets_in(loops, loops.columns, first_column + (line < columns ? line : 0));
    storage.y_starts[line] = static_cast<const T*>(product.y) + at.y;
  }
  __syncthreads();

  TileLoader<T, kSide, &LoopOffsets::x> x(work.x, storage.x_starts, rows);
  TileLoader<T, kSide, &LoopOffsets::y> y(work.y, storage.y_starts, columns);
  const OperandForms forms{Tile::lies_by_lines(work.x.along_depth), Tile::lies_by_lines(work.y.along_depth),
                           product.x_dtype, product.y_dtype};
  const int64_t first_step = part * product.steps_per_part;
  const int steps = lesser(work.steps - first_step, product.steps_per_part);
  TileSums<T, kSide> sums;
  int steps_in_run = 0;  // That follow the last one loaded.
  // The loads are kStages - 1 steps ahead.
#pragma unroll 1
  for (int step = 1 - kStages, loaded = 0; step < steps; ++step) {
    const int ready = loaded == kStages - 1 ? 0 : loaded + 1;
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    if (step + kStages - 1 < steps) {
      if (steps_in_run-- > 0) {
        x.advance(loops);
        y.advance(loops);
      } else {
        int64_t term = (first_step + step + kStages - 1) * Tile::kDepth;
        x.seek(loops, term);
        y.seek(loops, term);
        const LoopSize& k = loops.depth.inner.size;
        steps_in_run = lesser((k.value - take_place(term, k)) / Tile::kDepth - 1, steps);
      }
      x.load(storage.stages[loaded].x);
      y.load(storage.stages[loaded].y);
    }
    ptx::commit_copies();
    if (step >= 0) sums.add_product(storage.stages[ready].x, storage.stages[ready].y, forms);
    loaded = ready;
  }

  __syncthreads();
  sums.write(storage.sums);
  __syncthreads();
  // A thread takes four columns if they are a vector, else one, so that a warp's stores are neighbours.
  const int width = work.stores_vectors ? kQuad : 1;
  const int column = threadIdx.x * width % kSide;
  if (column >= columns) return;
  const LoopOffsets in_row = offsets_in(loops, loops.columns, first_column + column);
#pragma unroll 2
  for (int row = threadIdx.x * width / kSide; row < rows; row += kTiledThreads / kSide * width) {
    const LoopOffsets at = in_row + LoopOffsets{0, 0, storage.rows[row].out, storage.rows[row].scale};
    if (work.stores_vectors) {
      const uint4 bits = *reinterpret_cast<const uint4*>(&storage.sums[row][column]);
      using Sum = SumOf<T>;
      store_quad<Sum>(
          product, at,
          {bits_as<Sum>(bits.x), bits_as<Sum>(bits.y), bits_as<Sum>(bits.z), bits_as<Sum>(bits.w)}, kQuad,
          true);
    } else {
      store_sum(product.out, at, storage.sums[row][column]);
    }
  }
}

TiledPlan plan_for(const MatmulProblem& problem, const DeviceInfo& device) {
  const MatmulLoops loops(problem);
  const int side = prefers_large_tiles(loops, device.multiprocessors) ? 128 : 64;
  return {loops, side, step_terms(size_of(problem.x_dtype)), device.multiprocessors * blocks_at_once(side)};
}

template <class T, int kSide>
void launch_tiles(const Queue& queue, const MatmulProblem& problem, const TiledPlan& plan,
                  std::byte* workspace) {
  using Tile = OperandTile<T, kSide>;
  const MatmulLoops& loops = plan.loops;
  const auto reading = [&](const void* data, int64_t LoopOffsets::*operand, const LoopNest& lines,
                           bool along_depth) {
    for (const int width : {Tile::kVector, Tile::kWord}) {
      if (Tile::lies_by_lines(along_depth) == along_depth && is_aligned(data, width * sizeof(T)) &&
          loops.has_vectors(operand, along_depth ? loops.depth : lines, width)) {
        return TileReading{along_depth, width};
      }
    }
    return TileReading{along_depth, 1};
  };
  const QuadAccess quads(problem, loops, plan.split);
  const Work work{plan.work(), reading(problem.x, &LoopOffsets::x, loops.rows, quads.x.along_depth),
                  reading(problem.y, &LoopOffsets::y, loops.columns, quads.y.along_depth),
                  quads.stores_vectors != 0};
  launch(queue, tiled_kernel<T, kSide>, {plan.count_blocks(), kTiledThreads, sizeof(Storage<T, kSide>)},
         make_product(problem, loops, plan.split, workspace), work);
}

}  // namespace

size_t tiled_workspace(const MatmulProblem& problem, const DeviceInfo& device) {
  const TiledPlan plan = plan_for(problem, device);
  return plan.split.workspace_size(plan.loops);
}

void launch_tiled(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  const TiledPlan plan = plan_for(problem, queue.device);
  with_operand_type(problem.x_dtype, [&]<class T>(T) {
    (plan.side == 64 ? launch_tiles<T, 64> : launch_tiles<T, 128>)(queue, problem, plan, workspace);
  });
  add_parts(queue, problem, plan.loops, plan.split, workspace);
}

}  // namespace seqkern::cuda::matmul
