// Connectionist temporal classification: the loss, forced alignment and greedy decoding.
// docs/ctc.md defines what is computed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "seqkern/context.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

/// Each item's labels, of any integer type, on the host or on the context's device. The forms are:
/// - `values` (B, L) with `lengths`: padded with anything;
/// - `values` (B, L) alone: padded with negative numbers;
/// - `values` (N) with `lengths`: concatenated;
/// - `values` (N) with `indices`: sparse.
struct CtcLabels {
  ConstTensor values;
  std::optional<ConstTensor> lengths = {};  ///< (B)
  std::optional<ConstTensor> indices = {};  ///< (N, 2) of (item, position), in any order and without gaps
};

/// What an item gives that has too few frames for its labels.
enum class CtcInfeasible : uint8_t {
  kError,  ///< A ValueError. NaN in a plan's run or under graph capture, if a device holds labels or lengths.
  kZero,
  kInf
};

/// Twice what rounding to bf16 can do to the log of the sum of a frame's probabilities.
inline constexpr float kCtcLogSumTolerance = 0.0625F;

struct [[gnu::abi_tag("v2")]] CtcLossOptions {
  int64_t blank = -1;              ///< Counted from the end when negative.
  bool collapse_repeated = false;  ///< First turns each run of equal labels into one.
  bool merge_repeated = true;      ///< If false, every frame that is not blank emits a label.
  CtcInfeasible infeasible = CtcInfeasible::kError;
  /// No item has more labels. It saves workspace and time where no layout tells, as for concatenated labels.
  std::optional<int64_t> max_labels = {};
  /// True takes each frame's softmax, and false takes the scores as they are. Without a value they must be
  /// log-probabilities, as for PyTorch: a frame's log-sum beyond kCtcLogSumTolerance makes its item NaN.
  std::optional<bool> normalize = true;
};

struct [[gnu::abi_tag("v2")]] CtcAlignOptions {
  int64_t blank = -1;
  std::optional<int64_t> max_labels = {};  ///< As for the loss.
  bool normalize = true;                   ///< If false, the scores are taken as they are.
};

struct CtcDecodeOptions {
  int64_t blank = -1;
  bool merge_repeated = true;
};

struct CtcLossTensors {
  ConstTensor logits;  ///< (T, B, C)
  CtcLabels labels;
  Tensor loss;                                    ///< (B), f32 (f64 for f64)
  std::optional<Tensor> grad = {};                ///< d loss[b] / d logits, of the logits' shape and type
  std::optional<ConstTensor> input_lengths = {};  ///< (B), integers. May be on the host whatever the context.
};

struct CtcAlignTensors {
  ConstTensor logits;
  CtcLabels labels;
  Tensor path;   ///< (B, T), i32: each frame's class, and -1 past the item's length
  Tensor score;  ///< (B), f32 (f64 for f64): the path's log-probability
  std::optional<ConstTensor> input_lengths = {};
  std::optional<Tensor> frame_scores = {};  ///< (B, T), of the score's type: each frame's share of it
};

struct CtcDecodeTensors {
  ConstTensor logits;
  Tensor labels;   ///< (B, T), i32, padded with -1
  Tensor lengths;  ///< (B), i32
  std::optional<ConstTensor> input_lengths = {};
};

using CtcLossPlan = Plan<CtcLossTensors, CtcLossOptions>;
using CtcAlignPlan = Plan<CtcAlignTensors, CtcAlignOptions>;
using CtcDecodePlan = Plan<CtcDecodeTensors, CtcDecodeOptions>;

/// Gives a workspace of that many bytes, aligned as a plan's, which stays valid for the work of the call.
using WorkspaceSource = std::function<Workspace(size_t bytes)>;

/// These plan, take a workspace (without a `source`, from the context) and run. Unlike a plan they find
/// `max_labels` themselves from what is on the host. Under CtcInfeasible::kError, with labels or lengths on a
/// device, the loss waits for that device once.
SEQKERN_API void ctc_loss(const Context& context, const CtcLossTensors& tensors,
                          const CtcLossOptions& options = {}, const WorkspaceSource& source = {});
SEQKERN_API void ctc_align(const Context& context, const CtcAlignTensors& tensors,
                           const CtcAlignOptions& options = {}, const WorkspaceSource& source = {});
SEQKERN_API void ctc_greedy_decode(const Context& context, const CtcDecodeTensors& tensors,
                                   const CtcDecodeOptions& options = {});

}  // namespace seqkern
