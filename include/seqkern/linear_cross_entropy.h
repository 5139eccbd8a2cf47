// A linear layer and the cross-entropy of its logits, which never exist whole.
// docs/linear-cross-entropy.md defines what is computed.
#pragma once

#include <cstdint>
#include <optional>

#include "seqkern/context.h"
#include "seqkern/ctc.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

/// What becomes of the tokens' losses. A mean is over the tokens that are not ignored, and 0 without any.
enum class Reduction : uint8_t { kMean, kSum, kNone };

/// The logits are cap((x @ weight.T + bias) * logit_scale).
struct LinearCrossEntropyOptions {
  double logit_scale = 1;
  std::optional<double> softcap = {};  ///< cap(z) = softcap * tanh(z / softcap)
  double label_smoothing = 0;
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
};

/// The gradients that are given come with the loss for one product each, where a backward would repeat the
/// logits' product. They are those of the loss, or under Reduction::kNone of its sum. Each has its input's
/// shape, and its type or f32.
struct LinearCrossEntropyTensors {
  ConstTensor x;                         ///< (..., D)
  ConstTensor weight;                    ///< (V, D), of x's type
  ConstTensor labels;                    ///< (...), integers. May be on the host whatever the context.
  Tensor loss;                           ///< (), or (...) under Reduction::kNone. f32 (f64 for f64)
  std::optional<ConstTensor> bias = {};  ///< (V), of x's type or f32
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dweight = {};
  std::optional<Tensor> dbias = {};
};

/// Only the gradients that are given are computed, and they are overwritten.
struct LinearCrossEntropyBackwardTensors {
  /// Floating, of the loss's shape, or of shape () for all tokens. One of shape () may be on the host.
  ConstTensor dloss;
  ConstTensor x;
  ConstTensor weight;
  ConstTensor labels;
  std::optional<ConstTensor> bias = {};
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dweight = {};
  std::optional<Tensor> dbias = {};
};

using LinearCrossEntropyPlan = Plan<LinearCrossEntropyTensors, LinearCrossEntropyOptions>;
using LinearCrossEntropyBackwardPlan = Plan<LinearCrossEntropyBackwardTensors, LinearCrossEntropyOptions>;

/// These plan, take a workspace (without a `source`, from the context) and run. They fit their chunks to the
/// tokens that labels on the host leave, whereas a plan's chunks have a fixed size and only become fewer.
SEQKERN_API void linear_cross_entropy(const Context& context, const LinearCrossEntropyTensors& tensors,
                                      const LinearCrossEntropyOptions& options = {},
                                      const WorkspaceSource& source = {});
SEQKERN_API void linear_cross_entropy_backward(const Context& context,
                                               const LinearCrossEntropyBackwardTensors& tensors,
                                               const LinearCrossEntropyOptions& options = {},
                                               const WorkspaceSource& source = {});

}  // namespace seqkern
