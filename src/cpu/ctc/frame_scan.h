// The beam search's two passes over all classes of a frame. The rest of it gains nothing from vectors.
#pragma once

#include <cstdint>

#include "backend/ctc_problem.h"
#include "backend/kernel.h"

namespace seqkern::cpu {

// Both take the same workspace: a row of the logits' accumulator type, padded to a multiple of this.
inline constexpr int64_t kScannedTogether = 32;

struct FrameSummary {
  double blank, best_label;  // Logits. The second is NaN if any label's is.
  double sum;                // Of exp(logit - the greater of those two).
};

// Copies a frame to the row, with -inf for the blank.
struct FrameCopyProblem {
  const CtcInputs* inputs;
  int64_t frame = 0, item = 0;
  bool wants_sum = false;
  FrameSummary* summary = nullptr;
};

// Lists the classes whose logits in the row are `least` or more, or too close for the row's type to tell.
struct FrameListProblem {
  const CtcInputs* inputs;
  double least = 0;           // Not below the type's lowest number.
  int32_t* labels = nullptr;  // With room for a padded row.
  int64_t* count = nullptr;
};

struct FrameScan {
  Kernel<FrameCopyProblem> copy;
  Kernel<FrameListProblem> list;
};

// `backend` is a CPU's.
FrameScan select_frame_scan(const Backend& backend, const CtcInputs& inputs);

}  // namespace seqkern::cpu
