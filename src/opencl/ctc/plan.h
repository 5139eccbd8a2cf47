// The one argument that tells CTC's kernels all sizes, and where their arrays are. See plan.cl too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/ctc/workspace.h"

namespace seqkern::opencl {

struct CtcPlan {
  // Byte offsets of the arrays of gpu/ctc/workspace.h. Decoding keeps each frame's best class in `labels`.
  int64_t entry_counts = 0, entries = 0, starts = 0, labels = 0, references = 0, costs = 0;
  int64_t slot_of_label = 0, slot_classes = 0, some_position = 0;
  int64_t emissions = 0, occupancies = 0, checkpoints = 0, totals = 0, choices = 0;

  int64_t frames, batch, classes, blank;
  int32_t normalization, exact_rows;
  int32_t pairs = 0, slots = 0, chunks = 0, directions = 0, checkpoints_kept = 0;
  gpu::PairTiling tiling{};

  explicit CtcPlan(const CtcInputs& inputs)
      : frames(inputs.frames),
        batch(inputs.batch),
        classes(inputs.classes),
        blank(inputs.blank),
        normalization(static_cast<int32_t>(inputs.normalization)),
        exact_rows(seqkern::exact_rows(inputs.frames)) {}

  CtcPlan(const CtcInputs& inputs, const gpu::LossWorkspace& arrays, const gpu::PairTiling& of_sweep)
      : CtcPlan(inputs, static_cast<const gpu::ItemArrays&>(arrays)) {
    slot_of_label = offset(arrays, arrays.slot.of_label);
    slot_classes = offset(arrays, arrays.slot.classes);
    some_position = offset(arrays, arrays.slot.some_position);
    emissions = offset(arrays, arrays.emissions);
    occupancies = offset(arrays, arrays.occupancies);
    checkpoints = offset(arrays, arrays.checkpoints);
    totals = offset(arrays, arrays.totals);
    pairs = arrays.pairs;
    slots = arrays.slot.slots;
    chunks = arrays.chunks;
    directions = arrays.directions;
    checkpoints_kept = arrays.checkpoints_kept;
    tiling = of_sweep;
  }

  CtcPlan(const CtcInputs& inputs, const gpu::AlignWorkspace& arrays)
      : CtcPlan(inputs, static_cast<const gpu::ItemArrays&>(arrays)) {
    checkpoints = offset(arrays, arrays.checkpoints);
    choices = offset(arrays, arrays.choices);
    pairs = arrays.pairs;
    checkpoints_kept = arrays.spans - 1;
    tiling = arrays.tiling;
  }

 private:
  CtcPlan(const CtcInputs& inputs, const gpu::ItemArrays& arrays) : CtcPlan(inputs) {
    entry_counts = offset(arrays, arrays.entry_counts);
    entries = offset(arrays, arrays.entries);
    starts = offset(arrays, arrays.starts);
    labels = offset(arrays, arrays.labels);
    references = offset(arrays, arrays.references);
    costs = offset(arrays, arrays.costs);
  }

  // The items come first, and kernels get their address as that of the workspace.
  static int64_t offset(const gpu::ItemArrays& arrays, const void* array) {
    return static_cast<const std::byte*>(array) - reinterpret_cast<const std::byte*>(arrays.items);
  }
};

}  // namespace seqkern::opencl
