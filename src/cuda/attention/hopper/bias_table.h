// A distance bias as the Hopper kernels read it: in f32, each beside the next, and continued beyond its reach
// for as far as a tile spans. A thread then reads a tile's biases at fixed offsets from one address.
//
// Loads are slow beside the tensor cores, and most tiles need none: where the biases lie on a straight line,
// as ALiBi's do and all beyond the reach, threads compute them.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "backend/workspace.h"
#include "cuda/device.h"

namespace seqkern::cuda::hopper {

struct BiasTable {
  struct alignas(8) Pair {
    float own;
    float next;  // For a distance of one more.
  };

  // Through the biases of all tiles whose corner lies in a stretch, up to a few roundings.
  struct alignas(8) Line {
    float start;
    float slope;  // NaN if there is no such line.
  };

  static constexpr int kMostQueries = 192;  // Of a tile.
  static constexpr int kMostKeys = 128;
  static constexpr int kMargin = 2 * kMostQueries;
  static constexpr int kStretch = 64;

  Pair* pairs = nullptr;
  Line* lines = nullptr;
  float* gradients = nullptr;  // In the order of the pairs, if the backward sums them.
  int head_stride = 0;
  int reach = 0;

  static bool can_hold(const AttentionInputs& inputs);
  static BiasTable take(WorkspaceCarver& carver, const AttentionInputs& inputs, bool has_gradients = false);

  // Does nothing without a bias. The gradients start as zeros.
  void write(const Queue& queue, const AttentionInputs& inputs) const;

  void finish_gradient(const Queue& queue, const AttentionBackwardProblem& problem) const;

  SEQKERN_INLINE explicit operator bool() const { return pairs != nullptr; }
};

}  // namespace seqkern::cuda::hopper
