// The arguments that the CTC operators share: their checks, and their reduction for back ends.
#pragma once

#include <cstdint>
#include <optional>

#include "backend/ctc_problem.h"
#include "core/checker.h"
#include "ops/reduction.h"
#include "seqkern/ctc.h"

namespace seqkern {

// Shapes, types and options.
void check_ctc_inputs(const Checker& check, const Layout& logits,
                      const std::optional<ConstTensor>& input_lengths, int64_t blank);
void check_ctc_labels(const Checker& check, const CtcLabels& labels, int64_t batch,
                      std::optional<int64_t> max_labels);

CtcInputs reduce_ctc_inputs(const ConstTensor& logits, const std::optional<ConstTensor>& input_lengths,
                            int64_t blank);

// With the options of standard CTC.
CtcTargets reduce_ctc_labels(const CtcLabels& labels, int64_t frames, std::optional<int64_t> max_labels);

template <class Void>
BasicFramesView<Void> frames_view(const BasicTensor<Void>& tensor) {
  return {with_address(tensor).data, tensor.dtype, tensor.size(0) > 1 ? tensor.strides[0] : 0,
          tensor.size(1) > 1 ? tensor.strides[1] : 0, tensor.size(2) > 1 ? tensor.strides[2] : 1};
}

// Whether no device holds any of the labels and lengths.
bool is_on_host(const CtcInputs& inputs, const CtcTargets& targets);

// These check the values that are on the host. The second includes the first, and returns the best bound that
// it can find on an item's labels.
void check_input_lengths(const Checker& check, const CtcInputs& inputs);
int64_t check_label_values(const Checker& check, const CtcInputs& inputs, const CtcTargets& targets,
                           bool must_be_feasible);

void check_feasible(const Checker& check, int64_t item, FrameCounts counts);

}  // namespace seqkern
