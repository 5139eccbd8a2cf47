#include "cuda/attention/warp_decode/decode.h"

#include <algorithm>

#include "cuda/attention/lookup.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/warp_decode/kernel.cuh"
#include "cuda/launch_following.cuh"

namespace seqkern::cuda {
namespace warp_decode {
namespace {

constexpr int kMostClusterBlocks = mma::MergedRow::kSplitsPerLane;

int tile_channels(const AttentionInputs& inputs) {
  return greater(inputs.head_dim, inputs.value_dim) <= 64 ? 64 : kMostChannels;
}

template <class Visit>
void with_shape(const AttentionInputs& inputs, Visit visit) {
  const auto with_channels = [&]<int kChannels>() {
    if (inputs.has_8_bit_keys()) return visit(Shape<Float16, kChannels, true>{});
    if (inputs.dtype == DType::kF16) return visit(Shape<Float16, kChannels, false>{});
    visit(Shape<BFloat16, kChannels, false>{});
  };
  tile_channels(inputs) == 64 ? with_channels.template operator()<64>()
                              : with_channels.template operator()<kMostChannels>();
}

size_t shared_memory(const AttentionInputs& inputs, const TeamSize& team) {
  size_t bytes = 0;
  with_shape(inputs, [&]<class Shape>(Shape) {
    bytes = sizeof(Storage<Shape>) + team.warps * sizeof(typename Stream<Shape>::Storage) +
            team.block_slots(team.rows) * Team<Shape>::kSlotBytes;
  });
  return bytes;
}

// The warps that a multiprocessor holds.
int resident_warps(const AttentionInputs& inputs, const DeviceInfo& device) {
  const size_t bytes = shared_memory(inputs, {kRows, kMostWarps, kMostClusterBlocks});
  return bytes <= static_cast<size_t>(device.shared_memory) ? kMostWarps : kFewestWarps;
}

int64_t query_tiles(const AttentionInputs& inputs) {
  return inputs.batch * inputs.kv_heads * ceil_div(inputs.group_size() * typical_queries(inputs), kRows);
}

// Blocks of one warp serve those better: here most warps would find no keys, and keep others from starting.
bool has_many_short_sequences(const AttentionInputs& inputs, const DeviceInfo& device) {
  constexpr int64_t kFewestKeys = 256;
  return !inputs.batch_invariant && lesser(mma::key_span(inputs), typical_keys(inputs)) < kFewestKeys &&
         query_tiles(inputs) > kMostWarps / kFewestWarps * device.multiprocessors;
}

// Large blocks leave less to merge where heads are few and long, and small ones share out many more evenly.
int block_warps(const AttentionInputs& inputs, const DeviceInfo& device) {
  constexpr int64_t kShortKeys = 512;
  const bool is_few =
      !inputs.batch_invariant && !inputs.packing && query_tiles(inputs) <= device.multiprocessors;
  return is_few && mma::key_span(inputs) > kShortKeys ? resident_warps(inputs, device) : kFewestWarps;
}

template <CudaPath kPath>
mma::BlockShape block_shape_of(const AttentionInputs& inputs, const DeviceInfo& device) {
  const int warps = block_warps(inputs, device);
  const int64_t resident = resident_warps(inputs, device) / warps * device.multiprocessors;
  return {.rows = kRows,
          .columns = warps * step_keys(tile_channels(inputs) * inputs.k.element_size),
          .slices = 1,
          .streams = true,
          .waves = {resident, resident, 1, 2},
          .finds_own_jobs = true,
          .most_cluster_blocks = kPath == CudaPath::kHopper ? kMostClusterBlocks : 1};
}

template <CudaPath kPath>
void decode(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const mma::SplitPlan plan(problem, block_shape_of<kPath>(problem, queue.device), workspace);
  const TeamSize team{static_cast<int>(lesser(problem.group_size() * most_queries(problem), kRows)),
                      block_warps(problem, queue.device), plan.cluster_blocks()};
  const Arguments arguments{plan.parameters(), mma::MergedViews::of(problem), plan.few(), team};
  // Where a single wave is planned, a third block on some multiprocessors would end long after the others.
  const size_t least_memory = problem.batch_invariant ? 0 : queue.device.shared_memory / 3;
  const Grid grid{.blocks = plan.parameters().blocks.count(),
                  .threads = team.warps * kWarpSize,
                  .shared_memory = std::max(shared_memory(problem, team), least_memory),
                  .cluster_size = team.blocks > 1 ? team.blocks : 0};
  with_shape(problem, [&]<class Shape>(Shape) {
    const auto kernel = problem.distance_bias ? decode_kernel<Shape, true> : decode_kernel<Shape, false>;
    plan.run(queue, [&] { launch_following(queue, kernel, grid, arguments); });
  });
}

bool has_shared_mask(const AttentionInputs& inputs) {
  const ConstHeadsView& mask = inputs.mask;
  return mask.dtype == DType::kBool && mask.token_stride == 0 && mask.head_stride == 0 &&
         !inputs.has_mask_blocks();
}

}  // namespace
}  // namespace warp_decode

template <CudaPath kPath>
Candidate<AttentionProblem> warp_decoding(const AttentionProblem& problem, const DeviceInfo& device) {
  using namespace warp_decode;
  if (problem.k.element_size > 2 || problem.has_dropout || !mma::fits_ampere_tiles(problem) ||
      greater(problem.head_dim, problem.value_dim) > kMostChannels ||
      (problem.mask && !has_shared_mask(problem)) || !is_decoding(problem) ||
      has_many_short_sequences(problem, device))
    return std::nullopt;
  const mma::SplitPlan plan(problem, block_shape_of<kPath>(problem, device));
  return offer_after<decode<kPath>, Lookup::kNothing>("warp_decode", plan.workspace_size());
}

template Candidate<AttentionProblem> warp_decoding<CudaPath::kAmpere>(const AttentionProblem&,
                                                                      const DeviceInfo&);
template Candidate<AttentionProblem> warp_decoding<CudaPath::kHopper>(const AttentionProblem&,
                                                                      const DeviceInfo&);

}  // namespace seqkern::cuda
