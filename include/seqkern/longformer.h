// Longformer attention: a sliding window, and global tokens that see and are seen by all.
// docs/longformer.md defines what is computed.
#pragma once

#include <cstdint>
#include <optional>

#include "seqkern/context.h"
#include "seqkern/dropout.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

struct [[gnu::abi_tag("v2")]] LongformerOptions {
  int64_t window = 0;  ///< On each side: half of a Hugging Face attention_window.
  /// global_q is (B, H, G, D), and its row g belongs to the item's g-th global token that is not padding.
  bool compact_global_q = false;
  std::optional<double> scale = {};  ///< Default: 1 / sqrt(D).
  std::optional<Dropout> dropout = {};
  bool deterministic = false;  ///< As for attention.
};

/// q, k, v, their global twins and out are (B, H, S, D). `is_global` and `mask` may always be on the host.
struct LongformerTensors {
  ConstTensor q;
  ConstTensor k;
  ConstTensor v;
  Tensor out;
  std::optional<Tensor> lse = {};             ///< (B, H, S), f32 (f64 for f64)
  std::optional<ConstTensor> is_global = {};  ///< (B, S), boolean or integer
  std::optional<ConstTensor> mask = {};  ///< (B, S). Padding is false or 0, or negative in a floating type.
  /// These three serve the global rows, and default to q, k and v.
  std::optional<ConstTensor> global_q = {};
  std::optional<ConstTensor> global_k = {};
  std::optional<ConstTensor> global_v = {};
  std::optional<Tensor> out_remainder = {};  ///< As for attention.
};

/// Only the gradients that are given are computed. An absent global twin's share goes to dq, dk or dv.
struct LongformerBackwardTensors {
  ConstTensor dout;
  ConstTensor q;
  ConstTensor k;
  ConstTensor v;
  ConstTensor out;
  ConstTensor lse;
  std::optional<ConstTensor> dlse = {};
  std::optional<Tensor> dq = {};
  std::optional<Tensor> dk = {};
  std::optional<Tensor> dv = {};
  std::optional<Tensor> dglobal_q = {};
  std::optional<Tensor> dglobal_k = {};
  std::optional<Tensor> dglobal_v = {};
  std::optional<ConstTensor> is_global = {};
  std::optional<ConstTensor> mask = {};
  std::optional<ConstTensor> global_q = {};
  std::optional<ConstTensor> global_k = {};
  std::optional<ConstTensor> global_v = {};
  std::optional<ConstTensor> out_remainder = {};
};

using LongformerPlan = Plan<LongformerTensors, LongformerOptions>;
using LongformerBackwardPlan = Plan<LongformerBackwardTensors, LongformerOptions>;

/// These two plan, allocate a workspace and run.
SEQKERN_API void longformer_attention(const Context& context, const LongformerTensors& tensors,
                                      const LongformerOptions& options);
SEQKERN_API void longformer_attention_backward(const Context& context,
                                               const LongformerBackwardTensors& tensors,
                                               const LongformerOptions& options);

}  // namespace seqkern
