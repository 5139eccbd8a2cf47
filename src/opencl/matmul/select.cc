#include "opencl/matmul/select.h"

#include "backend/workspace.h"
#include "core/integers.h"
#include "gpu/matmul/plans.h"
#include "opencl/queue.h"

namespace seqkern::opencl {
namespace {

using namespace gpu::matmul;

// Every device has groups of this size.
constexpr int kGroupSize = OpenClOptions::kLeastGroupSize;

// As in product.cl.
struct Product {
  MatmulLoops loops;
  int64_t steps_per_part;
  int64_t part_stride;
  int32_t x_dtype;
  int32_t y_dtype;
  int32_t out_dtype;
  int32_t scales_terms;
  int32_t scales_sums;
  float scale;
};

// As in finishing.cl.
struct Shifts {
  uint32_t terms;
  int32_t x_zero_point;
  int32_t y_zero_point;
  int32_t out_zero_point;
  int32_t has_bias;
  int32_t has_y_zero_points;
  int32_t by_rows;
  float unit;
};

Program program_of(const char* path, const MatmulProblem& problem) {
  return Program(path).define("OPERAND_SIZE", size_of(problem.x_dtype));
}

Product product_of(const MatmulProblem& problem, const MatmulLoops& loops, int64_t steps_per_part) {
  return {.loops = loops,
          .steps_per_part = steps_per_part,
          .part_stride = loops.results(),
          .x_dtype = static_cast<int32_t>(problem.x_dtype),
          .y_dtype = static_cast<int32_t>(problem.y_dtype),
          .out_dtype = static_cast<int32_t>(problem.out_dtype),
          .scales_terms = scales_terms(problem),
          .scales_sums = problem.scales && !scales_terms(problem),
          .scale = static_cast<float>(problem.scale)};
}

// The sums lie in the order of the loops' results.
void add_parts(const Queue& queue, const MatmulPartsProblem& problem, const MatmulLoops& loops) {
  MatmulProblem product = problem.product;
  // Any program whose sums have that type will do.
  if (sum_type_of(product) != problem.sum_dtype) product.x_dtype = problem.sum_dtype;
  const PartsWork work(loops, problem, kGroupSize);
  const ZeroPoints& zeros = product.zero_points;
  const Shifts shifts{.terms = problem.terms,
                      .x_zero_point = zeros.x,
                      .y_zero_point = zeros.y,
                      .out_zero_point = zeros.out,
                      .has_bias = static_cast<bool>(product.bias),
                      .has_y_zero_points = static_cast<bool>(zeros.of_columns),
                      .by_rows = product.scaled_axis == ScaledAxis::kM,
                      .unit = problem.unit};
  queue.launch(program_of("matmul/finishing.cl", product), "add_parts",
               {ceil_div(work.results * work.lanes, kGroupSize), kGroupSize}, problem.sums, problem.x_sums,
               problem.y_sums, problem.totals, product.out, product.scales, product.bias, zeros.of_columns,
               product.keeps_out, product_of(product, loops, 0), work, shifts);
}

// Calls launch(product, out) for where the sums go: to the problem's out, or with a split to the workspace,
// from which they are then added.
template <class Launch>
void launch_in_parts(const Queue& queue, const MatmulProblem& problem, const MatmulLoops& loops,
                     const DepthSplit& split, std::byte* workspace, Launch launch) {
  const Product whole = product_of(problem, loops, split.steps_per_part);
  if (split.parts == 1) return launch(whole, problem.out);
  Product part = whole;
  part.loops = loops.with_dense_out();
  part.out_dtype = static_cast<int32_t>(sum_type_of(problem));
  part.scales_sums = false;
  part.scale = 1;
  launch(part, workspace);
  add_parts(queue, split.addition(problem, workspace), loops);
}

void launch_direct(const Queue& queue, const MatmulProblem& given, std::byte* workspace) {
  const DirectPlan plan(given, queue.device().compute_units);
  const MatmulProblem& problem = plan.problem;
  const DirectPlan::Work work = plan.work();
  launch_in_parts(queue, problem, plan.loops, plan.split, workspace, [&](const Product& product, void* out) {
    queue.launch(program_of("matmul/direct.cl", problem),
                 problem.m.size == 1 ? "direct_row" : "direct_squares",
                 {ceil_div(work.groups * plan.lanes, kGroupSize), kGroupSize}, problem.x, problem.y, out,
                 problem.scales, product, work);
  });
}

// A work-item has 8 x 8 sums.
constexpr int group_size_of(int side) { return side * side / 64; }

TiledPlan tiled_plan(const MatmulProblem& problem, const DeviceInfo& device) {
  constexpr int kLargeTileMemory = 40 << 10;
  // On short sums many small groups hide each other's stores better.
  constexpr int kShortSum = 128;
  const MatmulLoops loops(problem);
  const bool is_large = device.max_group_size >= group_size_of(128) &&
                        device.local_memory >= kLargeTileMemory && loops.depth.count > kShortSum &&
                        prefers_large_tiles(loops, device.compute_units);
  const int side = is_large ? 128 : 64;
  return {loops, side, side / 8, device.compute_units * 512 / group_size_of(side)};
}

void launch_tiled(const Queue& queue, const MatmulProblem& problem, std::byte* workspace) {
  const TiledPlan plan = tiled_plan(problem, queue.device());
  const MatmulLoops& loops = plan.loops;
  Program program = program_of("matmul/tiled.cl", problem);
  // On a CPU another program would take longer to compile than it saves.
  program.define("SIDE", plan.side)
      .define("HAS_FEW_ROWS", queue.device().is_gpu && loops.rows.count <= plan.side / 2);
  // The plan counts on 512 work-items in each compute unit, which share 65,536 registers.
  if (queue.device().has_ptx) program.limit_registers(128);
  launch_in_parts(queue, problem, loops, plan.split, workspace, [&](const Product& product, void* out) {
    queue.launch(program, "tiled", {plan.count_blocks(), group_size_of(plan.side)}, problem.x, problem.y, out,
                 problem.scales, product, plan.work(), QuadAccess(problem, loops, plan.split));
  });
}

// The workspace begins with the scales, if they are on the host.
size_t scales_size(const MatmulProblem& problem) {
  WorkspaceCarver carver;
  carver.take<int64_t>(problem.scales.on_host ? count_scales(problem) : 0);
  return carver.size();
}

template <void (*kLaunch)(const Queue&, const MatmulProblem&, std::byte*)>
void run(const Backend& backend, const MatmulProblem& given, std::byte* workspace) {
  const Queue& queue = queue_of(backend);
  MatmulProblem problem = with_rows_in_order(given);
  problem.scales = queue.send(workspace, given.scales, count_scales(given));
  kLaunch(queue, problem, workspace + scales_size(given));
}

// Room for the vectors that are on the host.
struct AdditionWorkspace {
  void* scales;
  void* bias;
  void* zero_points;
  size_t size;

  AdditionWorkspace(const MatmulProblem& product, std::byte* memory) {
    WorkspaceCarver carver(memory);
    scales = carver.take<int64_t>(product.scales.on_host ? count_scales(product) : 0);
    bias = carver.take<int64_t>(product.bias.on_host ? count_biases(product) : 0);
    zero_points =
        carver.take<int64_t>(product.zero_points.of_columns.on_host ? count_zero_points(product) : 0);
    size = carver.size();
  }
};

void run_addition(const Backend& backend, const MatmulPartsProblem& given, std::byte* workspace) {
  const Queue& queue = queue_of(backend);
  MatmulPartsProblem problem = given;
  MatmulProblem& product = problem.product;
  const AdditionWorkspace room(product, workspace);
  product.scales = queue.send(room.scales, product.scales, count_scales(product));
  product.bias = queue.send(room.bias, product.bias, count_biases(product));
  product.zero_points.of_columns =
      queue.send(room.zero_points, product.zero_points.of_columns, count_zero_points(product));
  add_parts(queue, problem, MatmulLoops(product, SharedAxes::kBatched));
}

void run_flip(const Backend& backend, const MatmulFlipProblem& problem, std::byte* /*workspace*/) {
  const MatmulLoops loops(problem.copy);
  queue_of(backend).launch(program_of("matmul/finishing.cl", problem.copy), "flip",
                           {ceil_div(loops.results(), kGroupSize), kGroupSize}, problem.copy.x,
                           problem.copy.out, loops);
}

}  // namespace

Kernel<MatmulProblem> select_kernel(const MatmulProblem& given, const DeviceInfo& device) {
  reject_f64("opencl", given);
  const MatmulProblem problem = with_rows_in_order(given);
  const MatmulLoops loops(problem);
  if (problem.k.size == 0 || is_very_small(loops) || is_thin(loops)) {
    const DirectPlan plan(problem, device.compute_units);
    return {"direct", scales_size(problem) + plan.split.workspace_size(plan.loops), run<launch_direct>};
  }
  return {"tiled", scales_size(problem) + tiled_plan(problem, device).split.workspace_size(loops),
          run<launch_tiled>};
}

Kernel<MatmulPartsProblem> select_kernel(const MatmulPartsProblem& problem) {
  return {"add_parts", AdditionWorkspace(problem.product, nullptr).size, run_addition};
}

Kernel<MatmulFlipProblem> select_kernel(const MatmulFlipProblem& /*problem*/) {
  return {"flip", 0, run_flip};
}

}  // namespace seqkern::opencl
