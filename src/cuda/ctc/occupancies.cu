// The parallel part of the loss. A label's occupancy needs both directions at its frame, and these are
// cheaper to compute again from the checkpoints, for all chunks at once, than to store.
#include "cuda/ctc/lattice.cuh"
#include "cuda/ctc/stages.h"

namespace seqkern::cuda {
namespace {

// A warp follows the paths that enter a chunk in its first pairs. They cannot leave its registers before the
// frame after the chunk, and the shares of different warps add up.
constexpr int kEntryPairs = kWarpPairs - kChunkFrames - 1;

// forward * backward / total, in fixed point.
__device__ __forceinline__ int share_of(Scaled forward, Scaled backward, Scaled unit) {
  const int exponent = max(forward.exponent + backward.exponent + unit.exponent, -80);
  return __float2int_rn(shifted(forward.mantissa * backward.mantissa * unit.mantissa, exponent));
}

// The greatest exponent in these pairs of a checkpoint.
template <int kPairs>
__device__ __forceinline__ int top_exponent(const Lattice& lattice, int checkpoint, int first) {
  int top = kZeroExponent;
#pragma unroll
  for (int index = 0; index < kPairs; ++index) {
    const States states = lattice.states(checkpoint, first + index);
    top = max(top, max(states.blank.exponent, states.label.exponent));
  }
  return top;
}

// A block of one warp to a tile of a chunk of an item.
template <bool kMerge>
__global__ void __launch_bounds__(kWarpSize, 24)
    occupancies_kernel(const __grid_constant__ gpu::LossWorkspace workspace, int tiles) {
  const int lane = threadIdx.x;
  const unsigned task = blockIdx.x;
  const int64_t item_index = task / tiles / workspace.chunks;

  const auto chunk = static_cast<int>(task / tiles % workspace.chunks);
  const int first_entry = static_cast<int>(task % tiles) * kEntryPairs;
  const gpu::CtcItem item = workspace.items[item_index];
  if (chunk * kChunkFrames >= item.frames || first_entry >= item.labels) return;
  const Scaled total = workspace.totals[item_index];
  if (is_zero(total)) return;
  const Scaled unit{1 / total.mantissa, workspace.kOccupancyBits - total.exponent};

  // A lane has the same labels in both directions, in opposite orders.
  const int first = first_entry + lane * kLanePairs;
  const int first_backward = item.labels - first - kLanePairs;
  const int chunk_backward = gpu::padded_chunks(item.frames) - 1 - chunk;
  const Lattice forward_lattice(workspace, item_index, item.labels, false);
  const Lattice backward_lattice(workspace, item_index, item.labels, true);

  // Most tiles are far from all likely paths. Fewer than 2^9 steps lead into one, each with mantissas below
  // 2, so at this bound all of its shares would round to 0.
  const int bound = top_exponent<kLanePairs>(forward_lattice, chunk - 1, first) +
                    top_exponent<kLanePairs + 2>(backward_lattice, chunk_backward, first_backward - 1) +
                    unit.exponent;
  if (__all_sync(kAllLanes, bound < -12)) return;

  LanePairs forward = forward_lattice.load(chunk - 1, first);
  LanePairs backward = backward_lattice.load(chunk_backward - 1, first_backward);
#pragma unroll
  for (int index = 0; index < kLanePairs; ++index) {
    if (first + index >= first_entry + kEntryPairs) forward.states[index] = {scaled_zero(), scaled_zero()};
  }

  const int64_t first_row = workspace.row(item_index, chunk * kChunkFrames);
  ChunkEmissions emissions;
  forward.fetch(emissions, workspace.emissions + first_row, workspace.slot.slots);

  Scaled inflows[kChunkFrames][kLanePairs];
#pragma unroll
  for (int frame = 0; frame < kChunkFrames; ++frame) {
    const Scaled before = forward.last_label_of(lane - 1);
    forward.advance<kMerge>(lane == 0 ? scaled_zero() : before, emissions[frame], inflows[frame]);
  }

#pragma unroll
  for (int frame = kChunkFrames - 1; frame >= 0; --frame) {
    Emissions reversed{emissions[frame].blank, {}};
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index)
      reversed.labels[index] = emissions[frame].labels[kLanePairs - 1 - index];
    Scaled unused[kLanePairs];
    const Scaled after = backward.last_label_of(lane + 1);
    backward.advance<kMerge>(lane == kWarpSize - 1 ? scaled_zero() : after, reversed, unused);

    int32_t* occupancies = workspace.occupancies + first_row + int64_t{frame} * workspace.slot.slots;
    int taken = 0;
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      const int share = share_of(inflows[frame][index], backward.states[kLanePairs - 1 - index].label, unit);
      if (share != 0) atomicAdd(occupancies + forward.slots[index], share);
      taken += share;
    }
    taken = __reduce_add_sync(kAllLanes, taken);
    if (lane == 0 && taken != 0) atomicSub(occupancies, taken);
  }
}

}  // namespace

void find_occupancies(const Queue& queue, const CtcLossProblem& problem,
                      const gpu::LossWorkspace& workspace) {
  const auto tiles = static_cast<int>(ceil_div(problem.targets.max_labels, kEntryPairs));
  launch(queue, problem.targets.merge_repeated ? occupancies_kernel<true> : occupancies_kernel<false>,
         {problem.batch * workspace.chunks * tiles, kWarpSize}, workspace, tiles);
}

}  // namespace seqkern::cuda
