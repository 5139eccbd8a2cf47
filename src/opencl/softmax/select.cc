#include "opencl/softmax/select.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "backend/workspace.h"
#include "core/checker.h"
#include "core/integers.h"
#include "gpu/softmax/tiling.h"
#include "gpu/softmax/traits.h"
#include "opencl/queue.h"

namespace seqkern::opencl {
namespace {

constexpr int kWidth = 4;

// plan.cl has the other side of these, and explains them.
struct Strides {
  int64_t outer, inner, axis, element, advance;
};

enum Phase : int32_t { kWhole, kSummarise, kFinish };

struct KernelPlan {
  Strides source, second, result, index;
  int64_t rows, length, padded_length;
  double scales[3];
  int32_t scale_types[3];
  int32_t source_type, second_type, result_type;
  int32_t is_simple, inner_size;
  int32_t rows_first, most_early, has_advance;
  int32_t span_bits, row_lane_bits, axis_lane_bits;
  int32_t parts, part_length, phase;
  int32_t log, inf_as_zero, post_op_count;
  int32_t in_f64, has_twin;
};

struct Table {
  SoftmaxGeometry geometry;
  SoftmaxPostOp post_ops[kMaxPostOps];
};

static_assert(sizeof(SoftmaxDimension) == 64 && sizeof(SoftmaxGeometry) == 656 &&
                  sizeof(SoftmaxPostOp) == 96 && kMaxPostOps == 32 && PostOp::kRound == 32,
              "plan.cl and post_ops.cl mirror these");

// What depends on the device and the layouts, but on no address.
struct Schedule {
  bool general;
  bool has_table;
  bool whole;
  DType type;
  int batch;
  int short_lane_bits = -1;  // As in forward.cl.
  gpu::SoftmaxTiling tiling;

  Schedule(const SoftmaxCommon& problem, const gpu::SoftmaxExtras& extras, const DeviceInfo& device,
           bool aligned)
      : general(!gpu::is_plain(problem, extras)),
        has_table(extras.post_op_count > 0 || !gpu::is_simple(problem.geometry)) {
    type = !general ? problem.source_type : problem.in_f64 && device.has_f64 ? DType::kF64 : DType::kF32;

    // A CPU runs the work-items one after another, so rows get few. Each size of group is compiled anew.
    const auto fitting = [&](int threads) {
      const int limit = std::min(device.max_group_size, device.local_memory / summary_bytes(kWidth));
      return static_cast<int>(std::bit_floor<unsigned>(std::min(device.is_gpu ? threads : 64, limit)));
    };
    // Every variant takes a second or two to compile, so a CPU goes without those that would gain it little.
    whole = aligned && (gpu::has_whole_columns(problem.geometry, kWidth) ||
                        ((device.is_gpu || !general) && gpu::has_whole_rows(problem.geometry, kWidth)));
    const bool may_be_short = device.is_gpu && !general && !extras.gradient;
    const auto tile = [&](int steps, int threads, int max_threads) {
      return gpu::tile_softmax(problem.geometry, aligned,
                               {.width = kWidth,
                                .steps = device.is_gpu ? steps : 64,
                                .threads = fitting(threads),
                                .max_threads = fitting(max_threads),
                                .busy_threads = int64_t{device.compute_units} * (device.is_gpu ? 512 : 1),
                                .lone_vectors = may_be_short && whole && type == DType::kF32 ? 1 : 2});
    };
    if (general) {
      batch = !device.is_gpu || problem.in_f64 ? 1 : whole && !extras.gradient ? 4 : 2;
      tiling = tile(8, 256, 256);
    } else {
      // Large batches outweigh the set-up, but leave too few registers for large groups or single elements.
      batch = !device.is_gpu ? 2 : whole ? 8 : 4;
      tiling = tile(batch, 128, 512);
      if (tiling.threads() > 128) tiling = tile(batch = 4, 512, 512);
      // A batch is worked through whole, however little of it a short row fills.
      if (device.is_gpu) batch = static_cast<int>(std::bit_ceil<uint64_t>(lesser(tiling.steps, batch)));
    }

    // A second launch is worth it to occupy the device, and keeps a work-item's running sums short.
    const int most_steps = std::min(512 * batch, 2048);
    const int64_t parts_to_occupy =
        tiling.tiles < device.compute_units && tiling.steps > int64_t{2} * batch
            ? lesser(ceil_div(int64_t{4} * device.compute_units, tiling.tiles), tiling.steps / batch)
            : 1;
    tiling.cut(greater(parts_to_occupy, ceil_div(tiling.steps, most_steps)));
    if (may_be_short && !tiling.rows_first && tiling.axis_lane_bits <= 2 && tiling.parts == 1 &&
        tiling.steps <= batch)
      short_lane_bits = tiling.axis_lane_bits;
  }

  int summary_bytes(int rows) const { return 2 * rows * static_cast<int>(size_of(accumulator_of(type))); }

  const char* name() const {
    constexpr const char* kNames[][2] = {{"rows", "rows_split"}, {"columns", "columns_split"}};
    return kNames[tiling.across][tiling.parts > 1];
  }
};

struct Workspace {
  Table* table = nullptr;
  std::byte* summaries = nullptr;
  size_t size;

  explicit Workspace(const Schedule& schedule, std::byte* memory = nullptr) {
    const gpu::SoftmaxTiling& tiling = schedule.tiling;
    WorkspaceCarver carver(memory);
    if (schedule.has_table) table = carver.take<Table>(1);
    if (tiling.parts > 1) {
      summaries =
          carver.take<std::byte>(tiling.tiles * tiling.parts, schedule.summary_bytes(tiling.tile_rows()));
    }
    size = carver.size();
  }
};

KernelPlan plan_of(const SoftmaxCommon& problem, const gpu::SoftmaxExtras& extras,
                   const gpu::SoftmaxTiling& tiling) {
  const SoftmaxGeometry& geometry = problem.geometry;
  const auto strides = [&](int64_t SoftmaxOffsets::*tensor) {
    return Strides{.outer = geometry.dimensions[0].stride.*tensor,
                   .inner = geometry.inner().stride.*tensor,
                   .axis = geometry.along().stride.*tensor,
                   .element = (tiling.across ? geometry.inner() : geometry.along()).stride.*tensor,
                   .advance = geometry.dimensions[geometry.row_rank].stride.*tensor * tiling.advance};
  };
  const auto number = [](auto value) { return static_cast<int32_t>(value); };
  const bool is_simple = gpu::is_simple(geometry);
  return {.source = strides(&SoftmaxOffsets::source),
          .second = strides(extras.gradient ? &SoftmaxOffsets::gradient : &SoftmaxOffsets::mask),
          .result = strides(&SoftmaxOffsets::result),
          .index = strides(&SoftmaxOffsets::index),
          .rows = geometry.rows,
          .length = geometry.length,
          .padded_length = geometry.padded_length,
          .scales = {problem.logit_scale.value, problem.src_scale.value, problem.dst_scale.value},
          .scale_types = {number(problem.logit_scale.dtype), number(problem.src_scale.dtype),
                          number(problem.dst_scale.dtype)},
          .source_type = number(problem.source_type),
          .second_type = number(extras.gradient_type),
          .result_type = number(problem.result_type),
          .is_simple = is_simple,
          .inner_size = is_simple && geometry.row_rank == 2 ? number(geometry.inner().size) : 1,
          .rows_first = tiling.rows_first,
          .most_early = tiling.most_early,
          .has_advance = tiling.advance != 0,
          .span_bits = tiling.span_bits,
          .row_lane_bits = tiling.row_lane_bits,
          .axis_lane_bits = tiling.axis_lane_bits,
          .parts = number(tiling.parts),
          .part_length = number(tiling.steps << tiling.step_bits()),
          .phase = tiling.parts > 1 ? kSummarise : kWhole,
          .log = problem.log,
          .inf_as_zero = extras.inf_as_zero,
          .post_op_count = extras.post_op_count,
          .in_f64 = problem.in_f64,
          .has_twin = problem.has_twin};
}

// The schedule is that of the addresses at the choice, even if these are better aligned.
template <class Problem, bool kAligned>
void run(const Backend& backend, const Problem& problem, std::byte* memory) {
  constexpr bool kForward = std::is_same_v<Problem, SoftmaxProblem>;
  const Queue& queue = queue_of(backend);
  const gpu::SoftmaxExtras extras(problem);
  const Schedule schedule(problem, extras, queue.device(), kAligned);
  const gpu::SoftmaxTiling& tiling = schedule.tiling;
  const Workspace workspace(schedule, memory);
  if (schedule.has_table) {
    Table table{problem.geometry, {}};
    if constexpr (kForward) std::ranges::copy(problem.post_ops, table.post_ops);
    queue.send(workspace.table, &table,
               offsetof(Table, post_ops) + extras.post_op_count * sizeof(SoftmaxPostOp));
  }

  Program program(kForward ? "softmax/forward.cl" : "softmax/backward.cl");
  program.define("TYPE", schedule.type).define("GENERAL", schedule.general).define("ACROSS", tiling.across);
  program.define("GROUP", tiling.threads()).define("BATCH", schedule.batch).define("WHOLE", schedule.whole);
  if (kForward) program.define("SHORT_LANE_BITS", schedule.short_lane_bits);
  KernelPlan plan = plan_of(problem, extras, tiling);
  const LocalMemory lines{int64_t{tiling.threads()} * schedule.summary_bytes(tiling.across ? kWidth : 1)};
  const auto launch = [&](const auto&... features) {
    const auto pass = [&] {
      queue.launch(program, "softmax", {tiling.tiles * tiling.parts, tiling.threads()}, plan, problem.source,
                   kForward ? extras.mask : extras.gradient, problem.result, workspace.summaries, lines,
                   features...);
    };
    pass();
    if (std::exchange(plan.phase, kFinish) == kSummarise) pass();
  };
  const auto launch_general = [&](const auto&... operands) {
    launch(workspace.table, problem.logit_scale.address, problem.src_scale.address, problem.dst_scale.address,
           problem.has_dropout ? problem.dropout : Dropout{}, operands...);
  };

  if (!schedule.general) {
    launch(static_cast<float>(problem.logit_scale.value),
           static_cast<float>(problem.src_scale.value / problem.dst_scale.value));
  } else if constexpr (kForward) {
    [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
      launch_general(problem.post_ops[kIndices].operand...);
    }
    (std::make_index_sequence<kMaxPostOps>());
  } else {
    launch_general();
  }
}

constexpr int kSlabGroup = 128;
constexpr int64_t kMostInSlabLane = 16;

// A group's rows must be whole vectors, so it has at least four.
bool suits_slabs(const SoftmaxProblem& problem, const DeviceInfo& device) {
  const SoftmaxGeometry& geometry = problem.geometry;
  const gpu::SoftmaxExtras extras(problem);
  return device.is_gpu && device.max_group_size >= kSlabGroup && gpu::is_plain(problem, extras) &&
         gpu::is_aligned(problem, extras) && geometry.shape == SoftmaxShape::kRows &&
         geometry.row_rank == 1 && geometry.length % kWidth != 0 &&
         geometry.length <= kMostInSlabLane * kSlabGroup / kWidth &&
         geometry.inner().stride.source == geometry.length &&
         geometry.inner().stride.result == geometry.length;
}

void run_slabs(const Backend& backend, const SoftmaxProblem& problem, std::byte* /*workspace*/) {
  const int64_t length = problem.geometry.length;
  const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(length, kMostInSlabLane)));
  Program program("softmax/slabs.cl");
  program.define("TYPE", problem.source_type).define("GENERAL", 0).define("ACROSS", 0).define("WHOLE", 0);
  program.define("GROUP", kSlabGroup)
      .define("LANES", lanes)
      .define("BATCH", ceil_div(length, int64_t{lanes} * kWidth));
  queue_of(backend).launch(program, "softmax",
                           {ceil_div(problem.geometry.rows, kSlabGroup / lanes), kSlabGroup}, problem.source,
                           problem.result, problem.geometry.rows, static_cast<int32_t>(length),
                           static_cast<float>(problem.logit_scale.value),
                           static_cast<float>(problem.src_scale.value / problem.dst_scale.value),
                           int32_t{problem.log}, int32_t{problem.inf_as_zero});
}

template <class Problem>
Kernel<Problem> select(const Checker& check, const Problem& problem, const DeviceInfo& device) {
  const gpu::SoftmaxExtras extras(problem);
  if (problem.in_f64 && !problem.has_twin && !device.has_f64)
    check.fail<BackendError>("the types or scales need f64, which ", device.name, " lacks");
  const bool aligned = gpu::is_aligned(problem, extras);
  const Schedule schedule(problem, extras, device, aligned);
  return {schedule.name(), Workspace(schedule).size, aligned ? run<Problem, true> : run<Problem, false>};
}

}  // namespace

Kernel<SoftmaxProblem> select_kernel(const SoftmaxProblem& problem, const DeviceInfo& device) {
  if (suits_slabs(problem, device)) return {"slabs", 0, run_slabs};
  return select(Checker{"softmax"}, problem, device);
}

Kernel<SoftmaxBackwardProblem> select_kernel(const SoftmaxBackwardProblem& problem,
                                             const DeviceInfo& device) {
  return select(Checker{"softmax_backward"}, problem, device);
}

}  // namespace seqkern::opencl
