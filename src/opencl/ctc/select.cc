// The stages are those of the CUDA back end, and docs/kernels.md describes them.
#include "opencl/ctc/select.h"

#include <bit>
#include <type_traits>
#include <vector>

#include "gpu/ctc/planning.h"
#include "opencl/ctc/plan.h"
#include "opencl/queue.h"

namespace seqkern::opencl {
namespace {

constexpr int kItemPairs = 2;        // The pairs that a work-item of the loss holds.
constexpr int kInFlight = 4;         // The loads of a work-item that shares a row.
constexpr int kMostTeamSlots = 128;  // More would take a team past 32 members, which can do without barriers.

// Group sizes. Both are powers of two.
int large_group(const DeviceInfo& device) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(lesser(device.max_group_size, 256))));
}
int small_group(const DeviceInfo& device) { return static_cast<int>(lesser(large_group(device), 64)); }

// Every view travels as HEADS, with the item or the row as its batch.
template <class Void>
BasicHeadsView<Void> as_heads(const BasicFramesView<Void>& view) {
  return {view.data, view.dtype, 0, view.item_stride, 0, view.frame_stride, view.class_stride};
}
ConstHeadsView as_heads(const IntegerTable& table) {
  return {table.elements.data, table.elements.dtype, 0, table.row_stride, 0, 0, table.column_stride};
}
template <class Value>
HeadsView as_heads(const PerFrame<Value>& view) {
  return {
      view.data, std::is_void_v<Value> ? DType::kF32 : DType::kI32, 0, view.item_stride, 0, view.frame_stride,
      0};
}

// Launches kernels whose first parameters are WORKSPACE.
class Stages {
 public:
  Stages(const Queue& queue, const CtcInputs& inputs, const CtcPlan& plan, void* arrays)
      : queue_(queue), inputs_(inputs), plan_(plan), arrays_(arrays), group_(large_group(queue.device())) {}

  template <class... Values>
  void launch(const char* name, Grid grid, const Values&... values) const {
    queue_.launch(program("ctc/ctc.cl"), name, grid, arrays_, plan_, values...);
  }

  template <class... Values>
  void for_items(const char* name, const Values&... values) const {
    launch(name, {inputs_.batch, group_}, values...);
  }

  // A team of work-items to each item's `frames`, with a member for every `share` of `elements`.
  template <class... Values>
  void for_frames(const Program& program, const char* name, int64_t frames, int64_t elements, int share,
                  const Values&... values) const {
    const auto team = std::bit_ceil(static_cast<unsigned>(clamped(ceil_div(elements, share), 1, group_)));
    queue_.launch(program, name, {ceil_div(frames * inputs_.batch, group_ / team), group_}, arrays_, plan_,
                  team, as_heads(inputs_.logits), values...);
  }

  Program program(const char* path) const {
    return Program(path)
        .define("GROUP", group_)
        .define("SMALL_GROUP", small_group(queue_.device()))
        .define("CHUNK_FRAMES", gpu::kChunkFrames)
        .define("OCCUPANCY_BITS", gpu::LossWorkspace::kOccupancyBits)
        .define("DEEPEST_PATH", kDeepestPath)
        .define("ITEM_PAIRS", kItemPairs)
        .define("ALIGN_PAIRS", gpu::AlignWorkspace::kThreadPairs)
        .define("IN_FLIGHT", kInFlight);
  }

  void read_labels(const CtcTargets& targets, FrameCounts* counts) const {
    if (targets.format == LabelFormat::kSparse) {
      launch("sort_entries", {1, group_}, as_heads(targets.indices), targets.indices.rows);
    } else if (targets.format == LabelFormat::kConcatenated) {
      launch("find_starts", {1, group_}, as_heads(targets.lengths), targets.values.columns);
    }
    for_items("read_labels", as_heads(inputs_.input_lengths), as_heads(targets.values),
              as_heads(targets.lengths), targets.values.columns, static_cast<int32_t>(targets.format),
              targets.collapse_repeated, targets.merge_repeated, counts);
  }

  void normalise_frames(const FramesView& grad) const {
    const int lanes = static_cast<int>(lesser(group_, 32));
    const bool is_dense = gpu::has_dense_rows(inputs_, grad);
    const int held = gpu::held_logits(is_dense);
    Program of_frames = program("ctc/frames.cl");
    of_frames.define("TYPE", inputs_.logits.dtype)
        .define("DENSE", is_dense)
        .define("HELD", held)
        .define("LANES", lanes)
        .define("PER_LOG_SUM_TOLERANCE", static_cast<int>(1 / kCtcLogSumTolerance));
    for_frames(of_frames, "normalise_frames", inputs_.frames,
               greater(inputs_.classes, is_dense ? lanes * held : 0), held, as_heads(grad));
  }

 private:
  const Queue& queue_;
  const CtcInputs& inputs_;
  CtcPlan plan_;
  void* arrays_;
  int group_;
};

void run_stages(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& arrays) {
  const int frames = arrays.chunks * gpu::kChunkFrames;
  const int small = small_group(queue.device());
  const int widest = large_group(queue.device()) * kItemPairs;
  const auto tiling = gpu::PairTiling::cover(arrays.pairs, frames, small * kItemPairs, widest, widest / 2);
  const Stages stages(queue, problem, CtcPlan(problem, arrays, tiling), arrays.items);
  const bool merge = problem.targets.merge_repeated;

  stages.read_labels(problem.targets, problem.counts);
  stages.for_frames(stages.program("ctc/ctc.cl"), "gather_emissions", frames,
                    lesser(arrays.slot.slots, kMostTeamSlots), kInFlight);
  for (int span = 0; span < ceil_div(frames, tiling.span); ++span) {
    stages.launch("sweep", {problem.batch * arrays.directions * tiling.tiles, tiling.width / kItemPairs},
                  merge, span);
  }
  if (problem.grad) {
    const int entry_pairs = small * kItemPairs - gpu::kChunkFrames - 1;
    const auto tiles = static_cast<int>(ceil_div(problem.targets.max_labels, entry_pairs));
    stages.launch("find_occupancies", {problem.batch * arrays.chunks * tiles, small}, merge, tiles,
                  entry_pairs);
  }
  stages.normalise_frames(problem.grad);
  stages.for_items("finish_loss", problem.loss.data, problem.loss.stride, as_heads(problem.logits),
                   as_heads(problem.grad), merge, problem.infeasible_loss, problem.impossible_loss);
}

void run_stages(const Queue& queue, const CtcAlignProblem& problem, const gpu::AlignWorkspace& arrays) {
  const Stages stages(queue, problem, CtcPlan(problem, arrays), arrays.items);
  const int group = arrays.tiling.width / gpu::AlignWorkspace::kThreadPairs;
  stages.read_labels(problem.targets, nullptr);
  stages.normalise_frames({});
  for (int span = 0; span + 1 < arrays.spans; ++span) {
    stages.launch("checkpoint_scores", {problem.batch * arrays.tiling.tiles, group}, as_heads(problem.logits),
                  span);
  }
  stages.launch("trace_path", {problem.batch, group}, as_heads(problem.logits), as_heads(problem.path));

  stages.for_items("finish_score", problem.score.data, problem.score.stride, as_heads(problem.logits),
                   as_heads(problem.path), as_heads(problem.frame_scores));
}

void run_stages(const Queue& queue, const CtcDecodeProblem& problem, int32_t* best) {
  const Stages stages(queue, problem, CtcPlan(problem), best);
  const ConstHeadsView input_lengths = as_heads(problem.input_lengths);
  stages.for_frames(stages.program("ctc/ctc.cl"), "find_best_classes", problem.frames, problem.classes,
                    2 * kInFlight, input_lengths);
  stages.for_items("collapse_classes", input_lengths, problem.merge_repeated, as_heads(problem.labels),
                   problem.lengths.data, problem.lengths.stride);
}

template <class Problem>
void run(const Backend& backend, const Problem& problem, std::byte* workspace) {
  const Queue& queue = queue_of(backend);
  Problem on_device = problem;
  WorkspaceCarver carver(workspace);
  const gpu::HostTables tables(on_device, carver);
  std::vector<int32_t> values(tables.count());
  for (int64_t index = 0; index < tables.count(); ++index) values[index] = tables[index];
  queue.send(tables.destination(), values.data(), values.size() * sizeof(int32_t));
  run_stages(queue, on_device,
             gpu::take_arrays(carver, problem, {small_group(queue.device()), large_group(queue.device())}));
}

template <class Problem>
Kernel<Problem> offer(const Problem& problem, const DeviceInfo& device) {
  return {gpu::kNames<Problem>.kernel,
          gpu::checked_workspace_size("opencl", problem, {small_group(device), large_group(device)}),
          run<Problem>};
}

}  // namespace

Kernel<CtcLossProblem> select_kernel(const CtcLossProblem& problem, const DeviceInfo& device) {
  return offer(problem, device);
}

Kernel<CtcAlignProblem> select_kernel(const CtcAlignProblem& problem, const DeviceInfo& device) {
  return offer(problem, device);
}

Kernel<CtcDecodeProblem> select_kernel(const CtcDecodeProblem& problem, const DeviceInfo& device) {
  return offer(problem, device);
}

}  // namespace seqkern::opencl
