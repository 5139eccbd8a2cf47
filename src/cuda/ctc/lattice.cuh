// An item's recursion in one direction, with the states in the registers of a warp.
//
// The backward direction is the forward one on reversed frames and labels. Its pair i is then label
// L - 1 - i and the blank after that label.
#pragma once

#include "cuda/ctc/scaled.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda {

using gpu::kChunkFrames;
using States = gpu::Pair<Scaled>;

inline constexpr int kLanePairs = 2;
inline constexpr int kWarpPairs = kWarpSize * kLanePairs;

// What a lane needs of one frame.
struct Emissions {
  Scaled blank;
  Scaled labels[kLanePairs];
};
using ChunkEmissions = Emissions[kChunkFrames];

// The neighbouring pairs that a lane holds. One that the item lacks takes the blank's emissions: before the
// first pair it stays zero, and after the last nothing hears from it.
struct LanePairs {
  States states[kLanePairs];
  int slots[kLanePairs];
  bool differs[kLanePairs];  // From the label before it, which can then lead here without a blank.

  // Through one frame. `before` is the label's state in the pair before the first. `inflows` receives the
  // labels' new states without their emissions.
  template <bool kMerge>
  __device__ __forceinline__ void advance(Scaled before, const Emissions& emissions,
                                          Scaled (&inflows)[kLanePairs]) {
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      const States old = states[index];
      const Scaled entering = old.blank + before;
      inflows[index] = kMerge ? old.label + (differs[index] ? entering : old.blank) : entering;
      states[index] = {entering * emissions.blank, inflows[index] * emissions.labels[index]};
      before = old.label;
    }
  }

  __device__ __forceinline__ Scaled last_label_of(int lane) const {
    const Scaled own = states[kLanePairs - 1].label;
    return {__shfl_sync(kAllLanes, own.mantissa, lane), __shfl_sync(kAllLanes, own.exponent, lane)};
  }

  // From rows that are `step` apart.
  __device__ __forceinline__ void fetch(ChunkEmissions& emissions, const Scaled* first_row, int step) const {
#pragma unroll
    for (int frame = 0; frame < kChunkFrames; ++frame) {
      emissions[frame].blank = first_row[frame * step];
#pragma unroll
      for (int index = 0; index < kLanePairs; ++index)
        emissions[frame].labels[index] = first_row[frame * step + slots[index]];
    }
  }
};

class Lattice {
 public:
  __device__ Lattice(const gpu::LossWorkspace& workspace, int64_t item, int labels, bool is_backward)
      : checkpoints_(workspace.checkpoints + (item * workspace.directions + is_backward) *
                                                 workspace.checkpoints_kept * workspace.pairs),
        slot_of_(workspace.slot.of_label + item * (workspace.pairs - 1)),
        pairs_(workspace.pairs),
        labels_(labels),
        is_backward_(is_backward) {}

  __device__ States* checkpoint(int index) const { return checkpoints_ + int64_t{index} * pairs_; }

  // A negative checkpoint stands for the start, where all probability is in the first blank.
  __device__ States states(int checkpoint_index, int pair) const {
    if (checkpoint_index >= 0 && pair >= 0 && pair <= labels_) return checkpoint(checkpoint_index)[pair];
    return {pair == 0 ? scaled_one() : scaled_zero(), scaled_zero()};
  }

  __device__ LanePairs load(int checkpoint_index, int first) const {
    LanePairs own;
    int slot_before = slot(first - 1);
#pragma unroll
    for (int index = 0; index < kLanePairs; ++index) {
      const int pair = first + index;
      own.states[index] = states(checkpoint_index, pair);
      own.slots[index] = slot(pair);
      own.differs[index] = own.slots[index] != slot_before;
      slot_before = own.slots[index];
    }
    return own;
  }

 private:
  __device__ int slot(int pair) const {
    return pair >= 0 && pair < labels_ ? slot_of_[is_backward_ ? labels_ - 1 - pair : pair] : 0;
  }

  States* checkpoints_;
  const int32_t* slot_of_;
  int pairs_;
  int labels_;
  bool is_backward_;
};

}  // namespace seqkern::cuda
