#include "cuda/softmax/select.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backend/workspace.h"
#include "cuda/runtime.h"
#include "cuda/softmax/plain.h"
#include "cuda/softmax/plan.h"
#include "gpu/softmax/traits.h"

namespace seqkern::cuda {
namespace softmax {
namespace {

constexpr int kMaxCluster = 8;  // The most blocks that every Hopper device can schedule together.
// Three blocks fit on a multiprocessor of Hopper, so that some load while others compute.
constexpr int kGoodTileBytes = 72 << 10;

using Extras = gpu::SoftmaxExtras;

// See kernels_for.
DType format_of(const SoftmaxCommon& problem, const Extras& extras) {
  if (problem.in_f64) return DType::kF64;
  const SoftmaxGeometry& geometry = problem.geometry;
  const DType type = problem.source_type;
  const bool all_halves = size_of(type) == 2 && gpu::has_one_type(problem, extras);
  const bool has_even_steps = geometry.rank == geometry.row_rank + 1 ||
                              (geometry.along().size % 8 == 0 && 64 % gpu::block_length(geometry) == 0);
  const bool has_columns_of_four = geometry.shape == SoftmaxShape::kColumns && geometry.inner().size % 8 == 4;
  return all_halves && has_even_steps && !has_columns_of_four && extras.post_op_count == 0 ? type
                                                                                           : DType::kF32;
}

// What a launch needs that depends on no address.
struct Schedule {
  DType format;
  Plan plan;
  size_t shared_memory = 0;

  Schedule(const SoftmaxCommon& problem, const Extras& extras, const DeviceInfo& device, bool aligned,
           bool on_hopper)
      : format(format_of(problem, extras)) {
    const int width = width_of(format);
    const int64_t source_bytes = extras.post_op_count > 0 ? 16 : width * size_of(problem.source_type);
    const int64_t vector_bytes = source_bytes + (extras.gradient ? width * size_of(extras.gradient_type) : 0);
    // 256 bytes a thread outweigh its set-up, but a row does better still with a whole warp.
    const bool is_short =
        gpu::has_whole_rows(problem.geometry, width) && problem.geometry.length / width <= 256;
    const int steps = extras.gradient || is_short ? 8 : 16;
    gpu::SoftmaxTiling& tiling = plan.tiling;
    tiling = gpu::tile_softmax(problem.geometry, aligned,
                               {.width = width,
                                .steps = steps,
                                .threads = kMaxThreads / 2,
                                .max_threads = kMaxThreads,
                                .busy_threads = int64_t{device.multiprocessors} * 512});
    const int lanes_in_warp = tiling.rows_first ? std::max(kWarpSize >> tiling.row_lane_bits, 1) : kWarpSize;
    plan.warps_per_row = std::max((1 << tiling.axis_lane_bits) / lanes_in_warp, 1);

    const int64_t step_bytes = tiling.threads() * vector_bytes;
    const int64_t good_steps = kGoodTileBytes / step_bytes;
    const int64_t all_steps = tiling.steps;
    if (on_hopper && tiling.steps > 2) {
      tiling.cut(clamped(greater(ceil_div(all_steps, good_steps), device.multiprocessors / tiling.tiles), 1,
                         kMaxCluster));
      if (tiling.parts > 1) plan.phase = Phase::kCluster;
    }
    if (table_bytes() + tiling.steps * step_bytes > device.shared_memory) {
      tiling.cut(ceil_div(all_steps, static_cast<int64_t>(std::bit_floor<uint64_t>(good_steps))));
      plan.phase = Phase::kSummarise;
    }
    plan.source.staging = table_bytes();
    plan.gradient.staging = plan.source.staging + tiling.steps * tiling.threads() * source_bytes;
    shared_memory = plan.source.staging + tiling.steps * step_bytes;
  }

  size_t workspace_size() const {
    WorkspaceCarver carver;
    if (plan.phase == Phase::kSummarise) carver.take<std::byte>(rows() * plan.tiling.parts, summary_bytes());
    return carver.size();
  }

  const char* name() const {
    constexpr const char* kNames[][3] = {{"rows", "rows_cluster", "rows_split"},
                                         {"columns", "columns_cluster", "columns_split"}};
    return kNames[plan.tiling.across][static_cast<int>(plan.phase)];
  }

  int64_t rows() const { return plan.tiling.tiles * plan.tiling.tile_rows(); }

 private:
  int summary_bytes() const { return 2 * size_of(accumulator_of(format)); }

  int table_bytes() const {
    if (plan.phase == Phase::kWhole && plan.warps_per_row == 1) return 0;
    const int64_t lines = plan.warps_per_row + (plan.phase == Phase::kCluster ? plan.tiling.parts : 0);
    return round_up(kTableStart + lines * plan.tiling.tile_rows() * summary_bytes(), 128);
  }
};

// From the first byte of a tensor to its last.
Range memory_of(const SoftmaxGeometry& geometry, const void* data, DType type,
                int64_t SoftmaxOffsets::*tensor) {
  const auto address = reinterpret_cast<int64_t>(data);
  Range memory{address, address + size_of(type)};
  for (int d = 0; d < geometry.rank; ++d) {
    const int64_t reach = (geometry.dimensions[d].size - 1) * (geometry.dimensions[d].stride.*tensor);
    (reach < 0 ? memory.begin : memory.end) += reach * size_of(type);
  }
  return memory;
}

void bind(Plan& plan, const SoftmaxCommon& problem, const Extras& extras) {
  const SoftmaxGeometry& geometry = problem.geometry;
  plan.parts = Divisor(plan.tiling.parts);
  plan.part_length = plan.tiling.steps << plan.tiling.step_bits();
  plan.is_simple = gpu::is_simple(geometry);
  if (plan.is_simple && geometry.row_rank == 2) plan.inner_size = Divisor(geometry.inner().size);
  plan.source.memory = memory_of(geometry, problem.source, problem.source_type, &SoftmaxOffsets::source);
  plan.gradient.memory =
      memory_of(geometry, extras.gradient, extras.gradient_type, &SoftmaxOffsets::gradient);
  plan.factors_on_device = gpu::has_device_factors(problem);
  if (!plan.factors_on_device) plan.factors = Factors<double>::fetch(problem, extras.post_op_count > 0);
}

template <class Problem>
Kernels kernels_of(DType format) {
  switch (format) {
    case DType::kF16: return kernels_for<Problem, DType::kF16>();
    case DType::kBF16: return kernels_for<Problem, DType::kBF16>();
    case DType::kF32: return kernels_for<Problem, DType::kF32>();
    default: return kernels_for<Problem, DType::kF64>();
  }
}

// The schedule is that of the addresses at the choice, even if these are better aligned.
template <class Problem, bool kAligned, bool kOnHopper>
void launch(const Queue& queue, const Problem& problem, std::byte* workspace) {
  Schedule schedule(problem, Extras(problem), queue.device, kAligned, kOnHopper);
  Plan& plan = schedule.plan;
  bind(plan, problem, Extras(problem));
  plan.summaries = workspace;

  const Kernels kernels = kernels_of<Problem>(schedule.format);
  const gpu::SoftmaxTiling& tiling = plan.tiling;
  const void* kernel = tiling.across ? kernels.across : kernels.along;
  Grid grid{tiling.tiles * tiling.parts, tiling.threads(), schedule.shared_memory};
  if (plan.phase == Phase::kCluster) grid.cluster_size = static_cast<int>(tiling.parts);
  launch_untyped(queue, kernel, grid, {&problem, &plan});
  if (plan.phase != Phase::kSummarise) return;

  constexpr int kWarps = 4;
  launch_untyped(
      queue, kernels.merge_parts,
      {.blocks = ceil_div(schedule.rows(), kWarps), .threads = kWarps * kWarpSize, .early = kOnHopper},
      {&problem, &plan});
  plan.phase = Phase::kFinish;
  grid.early = kOnHopper;
  launch_untyped(queue, kernel, grid, {&problem, &plan});
}

template <class Problem, bool kAligned, bool kOnHopper>
Kernel<Problem> offer_for(const Problem& problem, const DeviceInfo& device) {
  const Schedule schedule(problem, Extras(problem), device, kAligned, kOnHopper);
  return offer<Problem, launch<Problem, kAligned, kOnHopper>>(schedule.name(), schedule.workspace_size());
}

template <class Problem>
Kernel<Problem> select(const Problem& problem, const DeviceInfo& device, CudaPath path) {
  const Extras extras(problem);
  const bool aligned = gpu::is_aligned(problem, extras);
  if (aligned && gpu::is_plain(problem, extras)) {
    if (const auto kernel = short_rows(problem)) return *kernel;
    if (const auto kernel = slabs(problem)) return *kernel;
    if constexpr (std::is_same_v<Problem, SoftmaxProblem>) {
      if (const auto kernel = long_rows(problem, device, path)) return *kernel;
    }
  }
  constexpr decltype(&offer_for<Problem, false, false>) kOffers[2][2] = {
      {offer_for<Problem, false, false>, offer_for<Problem, false, true>},
      {offer_for<Problem, true, false>, offer_for<Problem, true, true>}};
  return kOffers[aligned][path == CudaPath::kHopper](problem, device);
}

}  // namespace
}  // namespace softmax

Kernel<SoftmaxProblem> select_kernel(const SoftmaxProblem& problem, const DeviceInfo& device, CudaPath path) {
  return softmax::select(problem, device, path);
}

Kernel<SoftmaxBackwardProblem> select_kernel(const SoftmaxBackwardProblem& problem, const DeviceInfo& device,
                                             CudaPath path) {
  return softmax::select(problem, device, path);
}

}  // namespace seqkern::cuda
