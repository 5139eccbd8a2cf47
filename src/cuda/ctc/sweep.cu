// The serial part of the loss. Each warp has a halo of one chunk, so the warps of a block meet only between
// chunks, and nothing but a shuffle lies between one frame and the next.
#include "cuda/ctc/lattice.cuh"
#include "cuda/ctc/stages.h"

namespace seqkern::cuda {
namespace {

constexpr int kHaloLanes = kChunkFrames / kLanePairs;
constexpr int kOwnedPairs = kWarpPairs - kChunkFrames;
constexpr int kMostWarps = 8;

// The last pairs of a warp, on their way to the halo of the next. Chunks in a row use different ones.
using Edge = States[kLanePairs][kHaloLanes];

// A block to a tile of one direction of an item, for the frames of one span.
template <bool kMerge>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    sweep_kernel(const __grid_constant__ gpu::LossWorkspace workspace, gpu::PairTiling tiling, int span) {
  __shared__ Edge edges[2][kMostWarps];
  const int tile = blockIdx.x % tiling.tiles;
  const bool is_backward = blockIdx.x / tiling.tiles % workspace.directions == 1;
  const int64_t item_index = blockIdx.x / tiling.tiles / workspace.directions;
  const gpu::CtcItem item = workspace.items[item_index];
  const int chunks = gpu::padded_chunks(item.frames);
  const int begin = span * (tiling.span / kChunkFrames);
  const int end = min(begin + tiling.span / kChunkFrames, chunks);
  if (item.status != gpu::ItemStatus::kFeasible || begin >= end || tiling.first_owned(tile) > item.labels)
    return;

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int first = tiling.first(tile) + warp * kOwnedPairs + (lane - kHaloLanes) * kLanePairs;
  const bool is_owner = lane >= kHaloLanes && first >= tiling.first_owned(tile);
  const bool keeps_all = workspace.directions == 2;
  const Lattice lattice(workspace, item_index, item.labels, is_backward);
  LanePairs own = lattice.load(keeps_all ? begin - 1 : (span - 1) % 2, first);

  const int row_step = is_backward ? -workspace.slot.slots : workspace.slot.slots;
  const Scaled* first_row =
      workspace.emissions + workspace.row(item_index, is_backward ? chunks * kChunkFrames - 1 : 0);
  const auto fetch = [&](ChunkEmissions& emissions, int chunk) {
    own.fetch(emissions, first_row + int64_t{min(chunk, end - 1) * kChunkFrames} * row_step, row_step);
  };
  const auto save = [&](int index_of_checkpoint, bool is_wanted) {
    States* checkpoint = lattice.checkpoint(index_of_checkpoint) + first;
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      if (is_wanted & is_owner & (first + index <= item.labels)) checkpoint[index] = own.states[index];
    }
  };
  const auto run = [&](ChunkEmissions& emissions, int chunk, Edge* edge) {
#pragma unroll
    for (const Emissions& frame : emissions) {
      Scaled inflows[kLanePairs];
      own.advance<kMerge>(own.last_label_of(max(lane - 1, 0)), frame, inflows);
    }
    fetch(emissions, chunk + 2);
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      own.states[index] = {normalised(own.states[index].blank), normalised(own.states[index].label)};
      if (lane >= kWarpSize - kHaloLanes) edge[0][index][lane % kHaloLanes] = own.states[index];
    }
    save(chunk, keeps_all);
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      if ((lane < kHaloLanes) & (warp > 0)) own.states[index] = edge[-1][index][lane % kHaloLanes];
    }
  };

  // Each chunk's emissions arrive while the one before it runs.
  ChunkEmissions even;
  ChunkEmissions odd;
  fetch(even, begin);
  fetch(odd, begin + 1);
  for (int chunk = begin; chunk < end; chunk += 2) {
    run(even, chunk, &edges[0][warp]);
    if (chunk + 1 == end) break;
    run(odd, chunk + 1, &edges[1][warp]);
  }
  save(span % 2, !keeps_all);

  if (is_backward || !is_owner || end < chunks) return;
#pragma unroll
  for (int index = 0; index < kLanePairs; ++index) {
    if (first + index == item.labels) workspace.totals[item_index] = own.states[index].blank;
  }
}

}  // namespace

void sweep(const Queue& queue, const CtcLossProblem& problem, const gpu::LossWorkspace& workspace) {
  const int64_t sweeps = problem.batch * workspace.directions;
  const int frames = workspace.chunks * kChunkFrames;
  // A warp for each of a multiprocessor's four schedulers is fastest, while there are enough of those.
  auto tiling = gpu::PairTiling::cover(workspace.pairs, frames, kOwnedPairs, 4 * kOwnedPairs, 96);
  if (sweeps * tiling.tiles > queue.device.multiprocessors) {
    tiling = gpu::PairTiling::cover(workspace.pairs, frames, kOwnedPairs, kMostWarps * kOwnedPairs, 128);
  }
  const Grid grid{sweeps * tiling.tiles, tiling.width / kOwnedPairs * kWarpSize};
  for (int span = 0; span < ceil_div(frames, tiling.span); ++span) {
    launch(queue, problem.targets.merge_repeated ? sweep_kernel<true> : sweep_kernel<false>, grid, workspace,
           tiling, span);
  }
}

}  // namespace seqkern::cuda
