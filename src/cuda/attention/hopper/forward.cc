// Chooses the forward kernel's variant and schedule.
#include "cuda/attention/hopper/forward.h"

#include <algorithm>
#include <climits>

#include "cuda/attention/hopper/forward/parameters.h"
#include "cuda/attention/hopper/shapes.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/runtime.h"
#include "gpu/as_const.h"

namespace seqkern::cuda {
namespace hopper::forward {
namespace {

constexpr int kLargestHead = 256;
constexpr size_t kCounterBytes = sizeof(*Schedule::taken);

// A mask that is the same for all queries is loaded as a single row.
ptx::HeadsShape mask_shape(const AttentionProblem& problem) {
  return {problem.batch, problem.q_heads, problem.mask.token_stride != 0 ? problem.q_len : 1, problem.k_len};
}

bool is_supported(const AttentionProblem& problem) {
  return problem.dtype != DType::kF32 && mma::fits_ampere_layouts(problem) && has_quick_cap(problem) &&
         ptx::tma_can_address(problem.q, query_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.k, key_shape(problem, problem.head_dim)) &&
         ptx::tma_can_address(problem.v, key_shape(problem, problem.value_dim)) &&
         ptx::tma_can_address(gpu::as_const(problem.out), query_shape(problem, problem.value_dim)) &&
         problem.batch * problem.q_heads * ceil_div(problem.q_len, kGroupRows) < INT_MAX / 2;
}

bool can_stage_mask(const AttentionProblem& problem, const Tiling& tiling) {
  return problem.mask && problem.mask.element_size <= tiling.mask_bytes &&
         ptx::tma_can_address(problem.mask, mask_shape(problem));
}

int head_size_of(const AttentionProblem& problem, Variant variant) {
  const int64_t widest = std::max(problem.head_dim, problem.value_dim);
  for (const int size : {64, 96, 128, 192}) {
    if (widest <= size && (variant == Variant::kPlain || has_all_variants(size))) return size;
  }
  return kLargestHead;
}

// A step of three warpgroups takes about a fifth longer than one of two, so they must save more rounds than
// that.
bool suits_small_tiles(const AttentionProblem& problem, const DeviceInfo& device) {
  const auto rounds = [&](Variant variant) {
    const int64_t tiles =
        problem.batch * problem.q_heads * ceil_div(problem.q_len, tiling_of(64, variant).rows());
    return ceil_div(tiles, device.multiprocessors);
  };
  return head_size_of(problem, Variant::kPlain) == 64 &&
         5 * rounds(Variant::kSmallPlain) < 6 * rounds(Variant::kPlain);
}

Variant variant_of(const AttentionProblem& problem, const DeviceInfo& device) {
  if (problem.channel_scale) return Variant::kChannelScale;
  if (problem.has_dropout) return Variant::kGeneral;
  const bool capped = problem.softcap != 0;
  if (problem.mask) {
    const Variant masked = capped ? Variant::kCapAndMask : Variant::kMask;
    return can_stage_mask(problem, tiling_of(head_size_of(problem, masked), masked)) ? masked
                                                                                     : Variant::kGeneral;
  }
  if (capped) return Variant::kCap;
  if (scaling_of(problem).modifies) return Variant::kGeneral;
  return suits_small_tiles(problem, device) ? Variant::kSmallPlain : Variant::kPlain;
}

Schedule schedule_of(const AttentionProblem& problem, const Tiling& tiling, const DeviceInfo& device,
                     unsigned* counter) {
  const int64_t heads = problem.batch * problem.q_heads;
  const auto query_tiles = static_cast<int>(ceil_div(problem.q_len, tiling.rows()));
  const auto tiles = static_cast<int>(heads * query_tiles);
  const int blocks = std::min(tiles, device.multiprocessors);

  const KeyVisibility& visibility = problem.visibility;
  const bool banded =
      visibility.left != KeyVisibility::kUnlimited || visibility.right != KeyVisibility::kUnlimited;
  if (!banded && !visibility.kv_lengths) return {query_tiles, tiles, 0, 1, blocks, nullptr};

  // Three tiles per block are enough for the short ones at the end of a section to even out the long ones.
  const int64_t to_balance = ceil_div(int64_t{3} * blocks, query_tiles);
  const int64_t head_bytes = problem.k_len * (problem.head_dim + problem.value_dim) * problem.k.element_size;
  const int64_t in_cache = std::max<int64_t>(device.l2_bytes / 2 / head_bytes, 1) * problem.group_size();
  const auto section_heads = static_cast<int>(std::min({to_balance, in_cache, heads}));
  // Idle warpgroups belong in the first tile, which is the shortest when causal. With an even number of them
  // that would save no step.
  const auto idle_rows =
      static_cast<int>(round_down(int64_t{query_tiles} * tiling.rows() - problem.q_len, kGroupRows));
  return {.query_tiles = query_tiles,
          .tiles = tiles,
          .rows_before_first = tiling.groups % 2 != 0 ? idle_rows : 0,
          .section_heads = section_heads,
          .blocks = blocks,
          .taken = tiles > blocks ? counter : nullptr};
}

Parameters make_parameters(const AttentionProblem& problem, Variant variant, const DeviceInfo& device,
                           unsigned* counter) {
  const Tiling tiling = tiling_of(head_size_of(problem, variant), variant);
  const int box_keys = is_longformer(variant) ? kPieceKeys : tiling.keys;
  const bool stages_mask = can_stage_mask(problem, tiling);
  const int mask_rows = problem.mask.token_stride != 0 ? kGroupRows : 1;
  return {
      .q = ptx::make_tensor_map(problem.q, query_shape(problem, problem.head_dim), tiling.rows()),
      .k = ptx::make_tensor_map(problem.k, key_shape(problem, problem.head_dim), box_keys),
      .v = ptx::make_tensor_map(problem.v, key_shape(problem, problem.value_dim), box_keys),
      .out = ptx::make_tensor_map(gpu::as_const(problem.out), query_shape(problem, problem.value_dim),
                                  kWarpRows),
      .mask =
          stages_mask ? ptx::make_tensor_map(problem.mask, mask_shape(problem), mask_rows) : ptx::TensorMap{},
      .stages_mask = stages_mask,
      .scale = static_cast<float>(problem.scale),
      .cap = static_cast<float>(problem.softcap),
      .damping = scaling_of(problem).damping,
      .wants_exact_out = problem.wants_exact_out(),
      .schedule = schedule_of(problem, tiling, device, counter),
      .problem = problem,
      .tokens = {},
      .division = {},
  };
}

template <DType kDType>
auto launcher_of(int head_size) {
  switch (head_size) {
    case 64: return launch_forward<kDType, 64>;
    case 96: return launch_forward<kDType, 96>;
    case 128: return launch_forward<kDType, 128>;
    case 192: return launch_forward<kDType, 192>;
    default: return launch_forward<kDType, kLargestHead>;
  }
}

void run_variant(const Queue& queue, Variant variant, const Parameters& parameters) {
  const int head_size = head_size_of(parameters.problem, variant);
  const auto launcher = parameters.problem.dtype == DType::kF16 ? launcher_of<DType::kF16>(head_size)
                                                                : launcher_of<DType::kBF16>(head_size);
  launcher(queue, variant, parameters);
}

void run_longformer(const Queue& queue, const AttentionProblem& ordinary, const TokenIndex& tokens,
                    const Companion& companion, std::byte* /*workspace*/) {
  const Variant variant = scaling_of(ordinary).modifies ? Variant::kGeneralLongformer : Variant::kLongformer;
  Parameters parameters = make_parameters(ordinary, variant, queue.device, tokens.counter);
  parameters.tokens = tokens;
  parameters.division = companion.division;
  run_variant(queue, variant, parameters);
  companion.launch();
}

void run_attention(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const Variant variant = variant_of(problem, queue.device);
  const Parameters parameters =
      make_parameters(problem, variant, queue.device, reinterpret_cast<unsigned*>(workspace));
  if (parameters.schedule.taken) {
    check(cudaMemsetAsync(parameters.schedule.taken, 0, kCounterBytes, queue.stream), "clearing a counter");
  }
  run_variant(queue, variant, parameters);
}

}  // namespace
}  // namespace hopper::forward

Candidate<AttentionProblem> hopper_attention(const AttentionProblem& problem, const DeviceInfo& /*device*/) {
  using namespace hopper::forward;
  if (!is_supported(problem)) return std::nullopt;
  return offer<AttentionProblem, run_attention>("hopper", kCounterBytes);
}

RowsCandidate<AttentionProblem> hopper_longformer(const AttentionProblem& ordinary,
                                                  const DeviceInfo& /*device*/) {
  using namespace hopper::forward;
  if (!is_supported(ordinary)) return std::nullopt;
  return {{"hopper", 0, run_longformer}};
}

}  // namespace seqkern::cuda
