// The recursion needs no softmax: a factor common to a frame's emissions changes no occupancy. So it runs on
// the few logits that an item uses, and the rest are read only once, afterwards.
#include "cuda/ctc/logit_types.cuh"
#include "cuda/ctc/scaled.cuh"
#include "cuda/ctc/stages.h"
#include "cuda/ctc/team.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kInFlight = 4;

// A team to a frame of an item, padding included. The reference is the greatest logit in a slot.
template <class T>
__global__ void __launch_bounds__(Team::kSharedBlock)
    emissions_kernel(const __grid_constant__ CtcInputs inputs,
                     const __grid_constant__ gpu::LossWorkspace workspace, int team_size) {
  __builtin_assume(team_size <= kWarpSize);
  const Team team(team_size);
  const FrameOfItem at(team.row, inputs.batch);
  const gpu::CtcItem item = workspace.items[at.item];
  const bool is_own = at.frame < item.frames;
  const int slots = at.frame < gpu::padded_chunks(item.frames) * gpu::kChunkFrames ? item.slots : 0;
  const int32_t* classes = workspace.slot.classes + at.item * workspace.slot.slots;
  const T* logits = static_cast<const T*>(inputs.logits.data) + inputs.logits.offset(at.frame, at.item);
  // As a stream, so that the logits do not push the emissions out of the cache.
  const auto load = [&](int first, float(&values)[kInFlight]) {
    int indices[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index)
      indices[index] = classes[min(first + index * team.size, slots - 1)];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const T* logit = logits + indices[index] * inputs.logits.class_stride;
      values[index] =
          is_own & (first + index * team.size < slots) ? static_cast<float>(__ldcs(logit)) : -INFINITY;
    }
  };

  // The second pass runs the other way, and starts with the values that the first ended with.
  const int step = kInFlight * team.size;
  float values[kInFlight];
  float reference = -INFINITY;
  int first = team.member;
  for (; first < slots; first += step) {
    load(first, values);
    for (const float value : values) reference = fmaxf(reference, value);
  }
  reference = team.maximum(reference);
  if (reference == -INFINITY) reference = 0;
  if (is_own && team.member == 0) workspace.references[at.item * inputs.frames + at.frame] = reference;

  const int64_t row = workspace.row(at.item, at.frame);
  for (first -= step; first >= 0; first -= step) {
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const int slot = first + index * team.size;
      if (slot >= slots) break;
      workspace.emissions[row + slot] =
          !is_own && slot == 0 ? scaled_one() : scaled_exp(values[index], reference);
      if (workspace.directions == 2)
        workspace.occupancies[row + slot] = (slot == 0) << workspace.kOccupancyBits;
    }
    if (first >= step) load(first - step, values);
  }
}

}  // namespace

void gather_emissions(const Queue& queue, const CtcLossProblem& problem,
                      const gpu::LossWorkspace& workspace) {
  const int team_size = Team::size_for(workspace.slot.slots, kInFlight, kWarpSize);
  const int64_t rows = problem.batch * workspace.chunks * gpu::kChunkFrames;
  launch(queue, for_logit_type(problem, []<class T>(T) { return emissions_kernel<T>; }),
         Team::grid(rows, team_size), problem, workspace, team_size);
}

}  // namespace seqkern::cuda
