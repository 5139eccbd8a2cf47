// Attention's checks and defaults, which Longformer attention builds on.
#pragma once

#include <optional>

#include "backend/attention_problem.h"
#include "backend/backend.h"
#include "core/checker.h"
#include "seqkern/attention.h"

namespace seqkern {

int64_t sequence_count(const auto& tensors) {
  return tensors.q_starts ? tensors.q_starts->size(0) - 1 : tensors.q.size(0);
}

// Null for none. The backward has no such tensor.
inline const ConstTensor* pages_of(const AttentionTensors& tensors) {
  return tensors.pages ? &*tensors.pages : nullptr;
}
inline const ConstTensor* pages_of(const AttentionBackwardTensors& /*tensors*/) { return nullptr; }

// Tk.
int64_t key_count(const auto& tensors) {
  const ConstTensor* pages = pages_of(tensors);
  return (pages ? pages->size(1) : 1) * tensors.k.size(2);
}

void check_attention(const Checker& check, const AttentionTensors& tensors, const AttentionOptions& options);
void check_attention(const Checker& check, const AttentionBackwardTensors& tensors,
                     const AttentionOptions& options);
void check_host_values(const Checker& check, const AttentionInputs& inputs, Device device);

AttentionProblem reduce_attention(const AttentionTensors& tensors, const AttentionOptions& options);
AttentionBackwardProblem reduce_attention(const AttentionBackwardTensors& tensors,
                                          const AttentionOptions& options);

bool has_no_scores(const AttentionInputs& inputs);

// Does nothing for a tensor that is absent or empty.
void fill(const Backend& backend, const std::optional<Tensor>& tensor, float value);

}  // namespace seqkern
