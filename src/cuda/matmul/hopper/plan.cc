#include <algorithm>
#include <array>

#include "core/integers.h"
#include "cuda/matmul/families.h"
#include "cuda/matmul/hopper/parameters.h"
#include "cuda/ptx/encode_tensor_map.h"

namespace seqkern::cuda::matmul {
namespace hopper {
namespace {

constexpr int64_t kMostIndex = 1 << 29;

// Which of a tensor's axes in a matrix has the neighbours, and which the lines of them.
struct Lines {
  MatmulAxis along;
  MatmulAxis across;
};

bool tma_can_address(const MatmulProblem& problem, int64_t MatmulOffsets::*tensor, DType dtype,
                     const Lines& lines) {
  const auto is_valid = [&](const MatmulAxis& axis) {
    constexpr int64_t kMostStride = int64_t{1} << 38;
    const int64_t stride = axis.stride.*tensor;
    return stride >= 0 && stride < kMostStride && stride * size_of(dtype) % kVectorBytes == 0;
  };
  return (lines.along.size == 1 || lines.along.stride.*tensor == 1) &&
         (lines.across.size == 1 || (lines.across.stride.*tensor != 0 && is_valid(lines.across))) &&
         std::ranges::all_of(problem.batches.axes, is_valid) &&
         std::ranges::all_of(problem.sums.axes, is_valid);
}

bool x_runs_along_depth(const MatmulProblem& problem) {
  return tma_can_address(problem, &MatmulOffsets::x, problem.x_dtype, {problem.k, problem.m});
}

// The outer loops of all four nests, each with its strides.
struct OuterLoops {
  std::array<OuterAxis, kOuterAxes> axes{};
  std::array<LoopOffsets, kOuterAxes> strides{};

  explicit OuterLoops(const MatmulLoops& loops) {
    int used = 0;
    const auto add = [&](Nest name, const LoopNest& nest) {
      int64_t inside = 1;
      const auto add_loop = [&](const Loop& loop) {
        if (loop.size.value == 1) return;
        axes.at(used) = {name, Divisor(inside), Divisor(loop.size.value)};
        strides.at(used++) = loop.stride;
        inside *= loop.size.value;
      };
      if (name == Nest::kBatches) add_loop(nest.inner);
      for (int64_t index = nest.first; index < nest.last; ++index) add_loop(loops.outer[index]);
    };
    add(Nest::kBatches, loops.batches);
    add(Nest::kRows, loops.rows);
    add(Nest::kColumns, loops.columns);
    add(Nest::kDepth, loops.depth);
  }
};

TensorBoxes describe(const void* data, DType dtype, const Loop& along, const Loop& across,
                     const OuterLoops& outer, int64_t LoopOffsets::*tensor, int box_lines) {
  TensorBoxes boxes{};
  std::array<cuuint64_t, 2 + kOuterAxes> sizes{static_cast<cuuint64_t>(along.size.value)};
  std::array<cuuint64_t, 1 + kOuterAxes> strides{};
  // A broadcast dimension is described as one of size 1, whose stride is never used.
  const auto set = [&](int dimension, int64_t size, int64_t stride) {
    const bool moves = size > 1 && stride != 0;
    sizes.at(dimension) = moves ? size : 1;
    strides.at(dimension - 1) = moves ? stride * size_of(dtype) : kVectorBytes;
    return moves;
  };
  set(1, across.size.value, across.stride.*tensor);
  for (int axis = 0; axis < kOuterAxes; ++axis) {
    boxes.steps[axis] = set(2 + axis, outer.axes.at(axis).size.value(), outer.strides.at(axis).*tensor);
  }
  boxes.box_bytes = box_lines * kStepBytes;
  boxes.map = ptx::encode_tensor_map(data, dtype, sizes, strides, box_lines);
  return boxes;
}

// How many tiles of `size` lines a nest has. None spans two matrices.
int64_t tiles_of(const LoopNest& nest, int64_t size) {
  return nest.count / nest.inner.size.value * ceil_div(nest.inner.size.value, size);
}

int64_t count_tiles(const MatmulLoops& loops, int width) {
  return loops.batches.count * tiles_of(loops.rows, kTileRows) * tiles_of(loops.columns, width);
}

// A narrow tile takes about 60% of a wide one's time.
int choose_width(const MatmulLoops& loops, const DeviceInfo& device) {
  const auto rounds = [&](int width) { return ceil_div(count_tiles(loops, width), device.multiprocessors); };
  return 3 * rounds(128) < 5 * rounds(256) ? 128 : 256;
}

struct HopperPlan {
  MatmulLoops loops;
  int width;
  int64_t step_terms;
  DepthSplit split;

  HopperPlan(const MatmulProblem& problem, const DeviceInfo& device)
      : HopperPlan(problem, choose_width(MatmulLoops(problem), device), device.multiprocessors) {}

  // The sums are split to occupy so many blocks.
  HopperPlan(const MatmulProblem& problem, int tile_width, int blocks)
      : loops(problem),
        width(tile_width),
        step_terms(kStepBytes / size_of(problem.x_dtype)),
        split(loops, tiles_of(loops.depth, step_terms), blocks / count_tiles(loops, width), 8) {}

  bool stores_boxes(const MatmulProblem& problem) const {
    return split.parts == 1 && is_aligned(problem.out) &&
           problem.n.size * size_of(problem.out_dtype) % kVectorBytes == 0 &&
           tma_can_address(problem, &MatmulOffsets::out, problem.out_dtype, {problem.n, problem.m});
  }

  Schedule schedule() const {
    // The tiles that are in work at one time then make a square, which reads the least from memory.
    constexpr int kBandTiles = 16;
    const int cluster_size = tiles_of(loops.rows, kTileRows) % 2 == 0 ? 2 : 1;
    const int64_t rows = tiles_of(loops.rows, kTileRows) / cluster_size;
    const int64_t columns = tiles_of(loops.columns, width);
    const int64_t band_height = lesser(kBandTiles / cluster_size, rows);
    const int64_t last_band = (rows - 1) / band_height;
    return {.cluster_size = cluster_size,
            .count = static_cast<int>(split.parts * loops.batches.count * rows * columns),
            .batches = Divisor(loops.batches.count),
            .tiles = Divisor(rows * columns),
            .band_tiles = Divisor(band_height * columns),
            .band_height = Divisor(band_height),
            .last_band_height = Divisor(rows - last_band * band_height),
            .last_band = static_cast<int>(last_band),
            .m_tiles = Divisor(ceil_div(loops.rows.inner.size.value, kTileRows)),
            .n_tiles = Divisor(ceil_div(loops.columns.inner.size.value, width)),
            .k_steps = Divisor(ceil_div(loops.depth.inner.size.value, step_terms)),
            .steps = static_cast<int>(tiles_of(loops.depth, step_terms))};
  }
};

Parameters parameters_of(const MatmulProblem& problem, const HopperPlan& plan, bool stores_boxes,
                         std::byte* workspace) {
  const MatmulLoops& loops = plan.loops;
  const OuterLoops outer(loops);
  const auto operand = [&](const MatmulProblem& as_x, const Loop& lines, int64_t LoopOffsets::*tensor) {
    const bool along_depth = x_runs_along_depth(as_x);
    const Loop& terms = loops.depth.inner;
    // TMA is slow to fill lines with zeros, and the sums of lines that do not exist are dropped.
    const auto box_lines = static_cast<int>(along_depth ? lesser(lines.size.value, kBoxLines) : kBoxLines);
    TensorBoxes boxes = describe(as_x.x, as_x.x_dtype, along_depth ? terms : lines,
                                 along_depth ? lines : terms, outer, tensor, box_lines);
    boxes.along_depth = along_depth;
    return boxes;
  };
  return {.x = operand(problem, loops.rows.inner, &LoopOffsets::x),
          .y = operand(problem.transposed(), loops.columns.inner, &LoopOffsets::y),
          .out = stores_boxes ? describe(problem.out, problem.out_dtype, loops.columns.inner,
                                         loops.rows.inner, outer, &LoopOffsets::out, kWarpRows)
                              : TensorBoxes{},
          .stores_boxes = stores_boxes,
          .keeps_out = static_cast<const float*>(problem.keeps_out),
          .outer = {outer.axes[0], outer.axes[1], outer.axes[2]},
          .schedule = plan.schedule(),
          .product = make_product(problem, loops, plan.split, workspace)};
}

}  // namespace

Parameters parameters_of_whole_sums(const MatmulProblem& problem, int width, bool stores) {
  return parameters_of(problem, HopperPlan(problem, width, 1), stores, nullptr);
}

}  // namespace hopper

bool suits_hopper(const MatmulProblem& problem) {
  using namespace hopper;
  if (size_of(problem.x_dtype) > 2 || problem.batches.rank + problem.sums.rank > kOuterAxes) return false;
  const MatmulLoops loops(problem);
  // Short axes leave tiles empty that the tiled kernel would fill, by folding the outer ones into them.
  const auto waste = [](const LoopNest& nest, int64_t size) {
    return static_cast<double>(tiles_of(nest, size)) / static_cast<double>(ceil_div(nest.count, size));
  };
  constexpr double kMostWaste = 2.5;
  return greater(greater(problem.m.size, problem.n.size), loops.depth.count) < kMostIndex &&
         count_tiles(loops, 128) < kMostIndex &&
         waste(loops.rows, kTileRows) * waste(loops.columns, 128) * waste(loops.depth, 64) <= kMostWaste;
}

// wgmma transposes only 16-bit operands.
bool hopper_reads_x(const MatmulProblem& problem) {
  return is_aligned(problem.x) &&
         (hopper::x_runs_along_depth(problem) ||
          (size_of(problem.x_dtype) == 2 &&
           hopper::tma_can_address(problem, &MatmulOffsets::x, problem.x_dtype, {problem.m, problem.k})));
}

bool hopper_keeps_out(const MatmulProblem& problem, const DeviceInfo& device) {
  return problem.batches.rank == 0 && suits_hopper(problem) && hopper_reads_x(problem) &&
         hopper_reads_x(problem.transposed()) && hopper::HopperPlan(problem, device).stores_boxes(problem);
}

size_t hopper_workspace(const MatmulProblem& problem, const DeviceInfo& device) {
  const hopper::HopperPlan plan(problem, device);
  return plan.split.workspace_size(plan.loops);
}

void launch_hopper(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  using namespace hopper;
  const HopperPlan plan(problem, queue.device);
  launch_kernel(queue, parameters_of(problem, plan, plan.stores_boxes(problem), workspace), plan.width);
  add_parts(queue, problem, plan.loops, plan.split, workspace);
}

}  // namespace seqkern::cuda::matmul
