// Scaled dot-product attention. docs/attention.md defines what is computed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "seqkern/context.h"
#include "seqkern/dropout.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

/// How many keys a query sees before and after its own position. An empty side has no limit.
struct Window {
  std::optional<int64_t> left = {};
  std::optional<int64_t> right = {};
};

/// How many queries and keys each element of a boolean mask stands for.
struct BlockSize {
  int64_t queries = 1;
  int64_t keys = 1;
};

struct [[gnu::abi_tag("v2")]] AttentionOptions {
  std::optional<double> scale = {};  ///< Default: 1 / sqrt(D).
  double softcap = 0;                ///< Scores become softcap * tanh(score / softcap). 0 is no cap.
  bool causal = false;
  Window window = {};
  std::optional<int64_t> q_offset = {};  ///< The first query's position among the keys. Default: Tk - Tq.
  std::optional<Dropout> dropout = {};
  bool deterministic = false;  ///< Asks a GPU's backward for the same bits on every run; all else gives them.
  /// In place of q_offset: lines each item's last query up with its last valid key, kv_lengths - Tq. That is
  /// the default for packed sequences and for pages.
  bool q_offset_last = false;
  /// Asks a GPU's forward for the same bits for a sequence, whatever else is in the call. The CPU gives them.
  bool batch_invariant = false;
  /// The mask then broadcasts to (B, Hq, ceil(Tq / queries), ceil(Tk / keys)).
  BlockSize mask_block = {};
  std::optional<double> k_scale = {};  ///< 8-bit keys stand for k * k_scale. Default: 1.
  std::optional<double> v_scale = {};  ///< The same for the values.
};

/// `scale`, `q_offset`, `kv_lengths`, the starts, `pages` and `sinks` may always be on the host.
struct AttentionTensors {
  ConstTensor q;                               ///< (B, Hq, Tq, D)
  ConstTensor k;                               ///< (B or 1, Hkv, Tk, D), of q's type, kI8 or kF8E4M3
  ConstTensor v;                               ///< (B or 1, Hkv, Tk, Dv), of k's type
  Tensor out;                                  ///< (B, Hq, Tq, Dv), of q's type or for 16 bits f32
  std::optional<Tensor> lse = {};              ///< (B, Hq, Tq), f32 (f64 for f64)
  std::optional<ConstTensor> mask = {};        ///< Boolean or additive; broadcasts to (B, Hq, Tq, Tk).
  std::optional<ConstTensor> scale = {};       ///< (D), in place of the option
  std::optional<ConstTensor> q_offset = {};    ///< (B) integers, in place of the option
  std::optional<ConstTensor> kv_lengths = {};  ///< (B) integers
  /// bf16, in the shape of a 16-bit out: what rounding took from it. It spares the backward a pass.
  std::optional<Tensor> out_remainder = {};
  /// (S + 1) integers, for S sequences end to end in a batch of 1. `q_offset` and `kv_lengths` are then (S).
  std::optional<ConstTensor> q_starts = {};
  std::optional<ConstTensor> kv_starts = {};  ///< The same for the keys. Default: q_starts.
  /// (S, N) integers. k and v are then a pool, (P, Hkv, page size, D or Dv), and key j of sequence s is row
  /// j % size of page pages[s, j / size]. Needs `kv_lengths`, and has no backward.
  std::optional<ConstTensor> pages = {};
  /// f32, in place of the options; each broadcasts to k's first three sizes. 8-bit keys have no backward.
  std::optional<ConstTensor> k_scale = {};
  std::optional<ConstTensor> v_scale = {};
  /// (Hq or 1, 2R + 1), f32 or of q's type. After the cap, the score of key j for a query at position p gains
  /// its column R + clamp(j - p, -R, R).
  std::optional<ConstTensor> distance_bias = {};
  /// (Hq), f32 or of q's type: one more score in each row's softmax, which has no value.
  std::optional<ConstTensor> sinks = {};
};

/// The forward's tensors and the gradients. Only the gradients that are given are computed; each has the
/// shape and type of its input, and is overwritten.
struct AttentionBackwardTensors {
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
  std::optional<Tensor> dmask = {};
  std::optional<ConstTensor> mask = {};
  std::optional<ConstTensor> scale = {};
  std::optional<ConstTensor> q_offset = {};
  std::optional<ConstTensor> kv_lengths = {};
  std::optional<ConstTensor> out_remainder = {};
  std::optional<ConstTensor> q_starts = {};
  std::optional<ConstTensor> kv_starts = {};
  std::optional<ConstTensor> distance_bias = {};
  std::optional<ConstTensor> sinks = {};
  std::optional<Tensor> ddistance_bias = {};
  std::optional<Tensor> dsinks = {};
};

/// Results over disjoint sets of keys, and the result over their union.
struct MergeAttentionTensors {
  std::span<const ConstTensor> outs;  ///< Each (B, H, T, Dv)
  std::span<const ConstTensor> lses;  ///< Each (B, H, T)
  Tensor out;
  Tensor lse;
};

using AttentionPlan = Plan<AttentionTensors, AttentionOptions>;
using AttentionBackwardPlan = Plan<AttentionBackwardTensors, AttentionOptions>;

/// These two plan, allocate a workspace and run.
SEQKERN_API void attention(const Context& context, const AttentionTensors& tensors,
                           const AttentionOptions& options = {});
SEQKERN_API void attention_backward(const Context& context, const AttentionBackwardTensors& tensors,
                                    const AttentionOptions& options = {});

/// Needs no workspace, and so has no plan.
SEQKERN_API void merge_attention(const Context& context, const MergeAttentionTensors& tensors);

}  // namespace seqkern
