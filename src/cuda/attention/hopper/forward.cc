// Chooses the forward kernel's features and schedule.
#include "cuda/attention/hopper/forward.h"

#include <algorithm>
#include <climits>

#include "cuda/attention/hopper/forward/parameters.h"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/mma/operands.h"
#include "gpu/as_const.h"

namespace seqkern::cuda {
namespace hopper::forward {
namespace {

// A mask that is the same for all queries is loaded as a single row.
ptx::HeadsShape mask_shape(const AttentionProblem& problem) {
  return {problem.batch, problem.q_heads, problem.mask.token_stride != 0 ? problem.q_len : 1, problem.k_len};
}

bool can_stage_mask(const AttentionProblem& problem, const Tiling& tiling) {
  return reads_mask(problem) && !problem.has_mask_blocks() &&
         problem.mask.element_size <= tiling.mask_bytes &&
         ptx::tma_can_address(problem.mask, mask_shape(problem));
}

int64_t typical_tiles(const AttentionInputs& inputs, const Tiling& tiling) {
  return ceil_div(typical_queries(inputs), tiling.rows());
}

// A step of three warpgroups takes about a fifth longer than one of two, so they must save more in rounds.
bool suits_small_tiles(const AttentionProblem& problem, const DeviceInfo& device) {
  const auto rounds = [&](Features features) {
    return ceil_div(problem.batch * problem.q_heads * typical_tiles(problem, tiling_of(64, features)),
                    device.multiprocessors);
  };
  return head_size_of(problem, false) == 64 && 5 * rounds(kSmallTiles) < 6 * rounds(0);
}

Features features_for(const AttentionProblem& problem, const DeviceInfo& device) {
  // Whether a mask can be staged depends on the batch's strides.
  const bool has_slow_mask =
      reads_mask(problem) && !can_stage_mask(problem, tiling_of(head_size_of(problem, true), kMask));
  const Features features = features_of(
      problem, has_slow_mask || !has_quick_scale(problem) || (problem.batch_invariant && problem.mask));
  if (features != 0 || problem.store.is_paged()) return features;
  return !problem.batch_invariant && suits_small_tiles(problem, device) ? kSmallTiles : 0;
}

// Three tiles per block are enough for the short ones at the end of a section to even out the long ones.
Order order_of_uneven_tiles(const AttentionProblem& problem, const Tiling& tiling, const DeviceInfo& device) {
  const int64_t to_balance = ceil_div(int64_t{3} * device.multiprocessors, typical_tiles(problem, tiling));
  const int64_t head_bytes =
      typical_keys(problem) * (problem.head_dim + problem.value_dim) * problem.k.element_size;
  const int64_t in_cache = std::max<int64_t>(device.l2_bytes / 2 / head_bytes, 1) * problem.group_size();
  return {std::min(to_balance, in_cache)};
}

template <class T>
auto launcher_of(int head_size) {
  switch (head_size) {
    case 64: return launch_forward<T, 64>;
    case 96: return launch_forward<T, 96>;
    case 128: return launch_forward<T, 128>;
    case 192: return launch_forward<T, 192>;
    case 256: return launch_forward<T, 256>;
    case 512: return launch_forward<T, 512>;
    default: return launch_forward<T, 576>;
  }
}

struct Plan {
  Features features;
  int head_size;
  Tiling tiling;
  WorkspaceCarver carver;
  unsigned* counter;
  BiasTable bias;
  Scheduler scheduler;

  Plan(const AttentionProblem& problem, const DeviceInfo& device, std::byte* workspace = nullptr)
      : features(features_for(problem, device)),
        head_size(head_size_of(problem, has(features, kAnyOption | kDropout) || problem.store.is_paged())),
        tiling(tiling_of(head_size, features)),
        carver(workspace),
        counter(carver.take<unsigned>(1)),
        bias(BiasTable::take(carver, problem)),
        scheduler(problem, carver) {}
};

void run(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  Plan plan(problem, queue.device, workspace);
  const int box_keys = box_keys_of(problem.store, plan.tiling.keys);
  const Parameters parameters =
      make_parameters(problem, plan.tiling, box_keys, queue.device, plan.scheduler, plan.counter, plan.bias);
  plan.bias.write(queue, problem);
  plan.scheduler.launch(queue, parameters.taken);
  if (problem.store.is_paged()) {
    const auto launch = problem.dtype == DType::kF16 ? launch_paged<Float16> : launch_paged<BFloat16>;
    return launch(queue, plan.head_size, plan.features, {parameters, PageTable::of(problem.store), box_keys});
  }
  const auto launcher = problem.dtype == DType::kF16 ? launcher_of<Float16>(plan.head_size)
                                                     : launcher_of<BFloat16>(plan.head_size);
  launcher(queue, plan.features, parameters);
}

Cut cut_of(const AttentionInputs& inputs, const Tiling& tiling, Order order = {}) {
  return {Side::kQueries, tiling.rows(), inputs.q_heads, order};
}

}  // namespace

bool is_supported(const AttentionProblem& problem) {
  return problem.k.element_size == 2 && BiasTable::can_hold(problem) && mma::fits_ampere_layouts(problem) &&
         problem.head_dim <= 576 && problem.value_dim <= 512 && has_quick_cap(problem) &&
         ptx::tma_can_address(problem.q, query_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim)) &&
         ptx::tma_can_address(gpu::as_const(problem.out), query_shape(problem, problem.value_dim)) &&
         RowRuns<kGroupRows>::of(problem, problem.batch, problem.q_heads, problem.q_len).count < INT_MAX / 2;
}

bool has_quick_scale(const AttentionInputs& inputs) {
  AttentionInputs without_options{};
  without_options.scale = inputs.softcap != 0 ? inputs.softcap : inputs.scale;
  return !score_rule_of(without_options).modifies;
}

int head_size_of(const AttentionInputs& inputs, bool has_options) {
  const int64_t widest = std::max(inputs.head_dim, inputs.value_dim);
  if (mma::is_wide(inputs)) return widest <= 512 ? 512 : 576;
  for (const int size : {64, 96, 128, 192}) {
    if (widest <= size && (!has_options || has_all_features(size))) return size;
  }
  return 256;
}

Parameters make_parameters(const AttentionProblem& problem, const Tiling& tiling, int box_keys,
                           const DeviceInfo& device, Scheduler& scheduler, unsigned* counter,
                           const BiasTable& bias) {
  const KeyVisibility& visibility = problem.visibility;
  const bool is_uneven = visibility.left != KeyVisibility::kUnlimited ||
                         visibility.right != KeyVisibility::kUnlimited || visibility.kv_lengths ||
                         problem.mask;
  const Schedule schedule = scheduler.add(
      cut_of(problem, tiling, is_uneven ? order_of_uneven_tiles(problem, tiling, device) : Order{}));
  const auto blocks = static_cast<int>(lesser(schedule.tickets(), device.multiprocessors));
  const bool stages_mask = can_stage_mask(problem, tiling);
  const int mask_rows = problem.mask.token_stride != 0 ? kGroupRows : 1;
  Parameters parameters{
      .q = query_map(problem, problem.q, problem.head_dim, tiling.rows()),
      .k = key_map(problem, problem.k, problem.head_dim, box_keys),
      .v = key_map(problem, problem.v, problem.value_dim, box_keys),
      .out = query_map(problem, gpu::as_const(problem.out), problem.value_dim, kWarpRows),
      .mask =
          stages_mask ? ptx::make_tensor_map(problem.mask, mask_shape(problem), mask_rows) : ptx::TensorMap{},
      .stages_mask = stages_mask,
      .wants_exact_out = problem.wants_exact_out(),
      // The first tile is the shortest when causal. With an even number of warpgroups it saves no step.
      .idles_first = is_uneven && tiling.groups % 2 != 0 && !problem.batch_invariant,
      .looks_ahead =
          head_size_of(problem, false) == 64 && typical_keys(problem) <= int64_t{kShortSteps} * tiling.keys,
      .score_rule = score_rule_of(problem),
      .schedule = schedule,
      .blocks = blocks,
      .taken = (is_uneven || problem.packing) && schedule.tickets() > blocks ? counter : nullptr,
      .additions = Additions::of(problem, bias),
      .problem = problem,
  };
  for (HeadsView* view :
       {&parameters.problem.out, &parameters.problem.lse, &parameters.problem.out_remainder})
    if (*view) view->data = view->at(-overhang(problem.packing.q_starts, problem.q_len), 0, 0);
  return parameters;
}

}  // namespace hopper::forward

Candidate<AttentionProblem> hopper_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace hopper::forward;
  if (!is_supported(problem)) return std::nullopt;
  Plan plan(problem, device);
  if (problem.store.is_paged() && (!hopper::has_large_boxes(problem.store) || problem.wants_exact_out() ||
                                   (plan.features & ~hopper::kCap) != 0))
    return std::nullopt;
  if (mma::is_wide(problem) && (plan.features != 0 || problem.store.is_paged())) return std::nullopt;
  plan.scheduler.add(cut_of(problem, plan.tiling));
  return offer<AttentionProblem, run>("hopper", plan.carver.size());
}

}  // namespace seqkern::cuda
