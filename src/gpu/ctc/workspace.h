// What the stages of CTC on a GPU hand to each other. Every array has the item as its first index.
#pragma once

#include <cstdint>

#include "backend/ctc_exact.h"
#include "backend/ctc_problem.h"
#include "backend/workspace.h"
#include "gpu/ctc/tiling.h"

namespace seqkern::gpu {

enum class ItemStatus : int32_t { kInvalid, kInfeasible, kFeasible };

struct alignas(16) CtcItem {
  ItemStatus status;
  // All are 0 unless the item is feasible.
  int32_t frames;
  int32_t labels;
  int32_t slots;
};

// mantissa * 2^exponent: a probability far below the range of a float, at a float's precision.
struct alignas(8) Scaled {
  float mantissa;
  int32_t exponent;
};

template <class Weight>
struct alignas(16) Pair {
  Weight blank;
  Weight label;
};

// Room for `kept` rows of pairs for each item. The exact recursion takes it over after their last use.
template <class Weight>
Pair<Weight>* take_checkpoints(WorkspaceCarver& carver, const CtcInputs& inputs, int64_t kept, int pairs) {
  constexpr int64_t kRatio = sizeof(ExactPair<float>) / sizeof(Pair<Weight>);
  static_assert(kRatio * sizeof(Pair<Weight>) == sizeof(ExactPair<float>));
  return carver.take<Pair<Weight>>(inputs.batch * greater(kept, kRatio * exact_rows(inputs.frames)), pairs);
}

// What the loss and the alignment share.
struct ItemArrays {
  CtcItem* items;
  // For sparse labels: how many each item has, (B), and their entries by item and position.
  uint32_t* entry_counts;
  int64_t* entries;
  int64_t* starts;  // (B), for concatenated and sparse labels. Past their end after a bad length or index.
  int32_t* labels;  // (B, max_labels), after collapsing.
  // (B, T): the greatest logit, which the loss seeks only in the slots. The recursions count logits from it,
  // or a wholly masked frame would swamp all other terms.
  float* references;
  float* costs;  // (B, T): minus the score of the reference, or NaN if the frame makes its item undefined.

  static ItemArrays take(WorkspaceCarver& carver, const CtcInputs& inputs, const CtcTargets& targets) {
    return {carver.take<CtcItem>(inputs.batch),
            carver.take<uint32_t>(targets.indices ? inputs.batch : 0),
            carver.take<int64_t>(targets.indices.rows),
            carver.take<int64_t>(inputs.batch),
            carver.take<int32_t>(inputs.batch, targets.max_labels),
            carver.take<float>(inputs.batch, inputs.frames),
            carver.take<float>(inputs.batch, inputs.frames)};
  }
};

// Each class that an item uses has a *slot*, and the blank has slot 0.
struct SlotArrays {
  int slots;               // The most of any item.
  int32_t* of_label;       // (B, max_labels)
  int32_t* classes;        // (B, slots)
  int32_t* some_position;  // (B, C): of a label of that class. Only classes that have one are written.
};

struct LossWorkspace : ItemArrays {
  // An occupancy is a fixed-point number, so that its sum is the same in any order.
  static constexpr int kOccupancyBits = 30;

  SlotArrays slot;
  int chunks;  // The most of any item.
  int pairs;
  int directions;
  // With a gradient, one after each chunk. Without, two that take turns to carry the states between launches.
  int checkpoints_kept;
  Scaled* emissions;          // (B, padded T, slots): exp(logit - reference).
  int32_t* occupancies;       // The same shape; only with a gradient.
  Pair<Scaled>* checkpoints;  // (B, directions, checkpoints_kept, pairs), each direction in its own order.
  Scaled* totals;             // (B): the sum over all paths of the product of their emissions.

  static LossWorkspace take(WorkspaceCarver& carver, const CtcLossProblem& problem) {
    const int64_t batch = problem.batch;
    const bool has_grad = static_cast<bool>(problem.grad);
    const int chunks = padded_chunks(static_cast<int>(problem.frames));
    const auto pairs = static_cast<int>(problem.targets.max_labels + 1);
    const auto slots = static_cast<int>(clamped(problem.classes, 1, pairs));
    const int64_t cells = int64_t{chunks} * kChunkFrames * slots;
    const int directions = has_grad ? 2 : 1;
    const int kept = has_grad ? chunks : 2;
    return {ItemArrays::take(carver, problem, problem.targets),
            {slots, carver.take<int32_t>(batch, pairs - 1), carver.take<int32_t>(batch, slots),
             carver.take<int32_t>(batch, problem.classes)},
            chunks,
            pairs,
            directions,
            kept,
            carver.take<Scaled>(batch, cells),
            carver.take<int32_t>(batch, has_grad ? cells : 0),
            take_checkpoints<Scaled>(carver, problem, int64_t{directions} * kept, pairs),
            carver.take<Scaled>(batch)};
  }

  // Of a frame's slots, in `emissions` and `occupancies`.
  SEQKERN_INLINE int64_t row(int64_t item, int64_t frame) const {
    return (item * chunks * kChunkFrames + frame) * slot.slots;
  }
};

// The scores are kept only between spans. The path is then traced back a span at a time, by running the
// recursion again on the one tile that leads to the state where that span ends.
struct AlignWorkspace : ItemArrays {
  static constexpr int kThreadPairs = 4;

  PairTiling tiling;
  int pairs;
  int spans;
  Pair<double>* checkpoints;  // (B, spans - 1, pairs). OpenCL keeps two floats in place of a double.
  uint32_t* choices;          // (B, a span's chunks, width): four bits for each frame of the chunk.

  static AlignWorkspace take(WorkspaceCarver& carver, const CtcAlignProblem& problem, GroupSizes groups) {
    const auto pairs = static_cast<int>(problem.targets.max_labels + 1);
    const int widest = groups.most * kThreadPairs;
    const auto tiling =
        PairTiling::cover(pairs, problem.frames, groups.unit * kThreadPairs, widest, widest / 2);
    const auto spans = static_cast<int>(ceil_div(greater(problem.frames, 1), tiling.span));
    return {ItemArrays::take(carver, problem, problem.targets),
            tiling,
            pairs,
            spans,
            take_checkpoints<double>(carver, problem, spans - 1, pairs),
            carver.take<uint32_t>(problem.batch * (tiling.span / kChunkFrames), tiling.width)};
  }
};

}  // namespace seqkern::gpu
