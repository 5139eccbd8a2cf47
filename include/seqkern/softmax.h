// Softmax and log-softmax along any axis. docs/softmax.md defines what is computed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "seqkern/context.h"
#include "seqkern/dropout.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

inline constexpr int kMaxPostOps = 32;

/// A step that turns each value v of the result into another, with a = alpha and b = beta.
struct PostOp {
  enum Kind : uint8_t {
    kSum,  ///< v + a * (the old contents of out). a = 1.

    // Of v and w, which is alpha if that is given and otherwise the next of the operands.
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMax,
    kMin,
    kGe,  ///< The comparisons give 1 or 0.
    kGt,
    kLe,
    kLt,
    kEq,
    kNe,

    kRelu,         ///< v > 0 ? v : a v. a = 0.
    kElu,          ///< v > 0 ? v : a (e^v - 1). a = 1.
    kLinear,       ///< a v + b. a = 1, b = 0.
    kClip,         ///< To [a, b], which have no defaults.
    kPow,          ///< a v^b, with no defaults.
    kSwish,        ///< v logistic(a v). a = 1.
    kSoftRelu,     ///< ln(1 + e^(a v)) / a. a = 1.
    kHardSigmoid,  ///< a v + b, clipped to [0, 1]. a = 1/6, b = 1/2.
    kHardSwish,    ///< v times that.
    kMish,
    kGeluTanh,
    kGeluErf,
    kLogistic,
    kTanh,
    kExp,
    kLog,
    kSqrt,
    kSquare,
    kAbs,
    kRound  ///< Ties go to the even neighbour.
  };

  Kind kind = kSum;
  std::optional<double> alpha = {};
  std::optional<double> beta = {};
};

constexpr bool is_binary(PostOp::Kind kind) { return kind >= PostOp::kAdd && kind <= PostOp::kNe; }

/// Says that the tensors hold one of logical `shape`, with each of `blocks` split off as an inner dimension,
/// in that order. nChw16c is {{N, C, H, W}, {{1, 16}}}, over tensors of shape (N, ceil(C / 16), H, W, 16).
struct Blocked {
  struct Block {
    int64_t axis;
    int64_t size;
  };

  Dims shape;
  std::vector<Block> blocks = {};
};

/// out = dropout(post_ops(softmax(x * logit_scale) * src_scale) / dst_scale)
struct SoftmaxOptions {
  int64_t axis = -1;  ///< Counts logical dimensions, from the end if negative.
  bool log = false;
  double logit_scale = 1;
  bool inf_as_zero = false;  ///< A row of only -inf gives zeros (-inf with `log`) and not NaN.
  double src_scale = 1;
  std::vector<PostOp> post_ops = {};
  double dst_scale = 1;
  std::optional<Dropout> dropout = {};
  std::optional<Blocked> blocked = {};
};

/// One floating number each on the context's device, in place of the option. They are read at every run.
struct SoftmaxScales {
  std::optional<ConstTensor> logit = {};
  std::optional<ConstTensor> src = {};
  std::optional<ConstTensor> dst = {};
};

/// x, out and the operands are f64, f32, f16, bf16, int8 or uint8, each whatever the others are.
struct SoftmaxTensors {
  ConstTensor x;
  Tensor out;                              ///< Of x's shape. It may be x itself.
  std::optional<Tensor> mask = {};         ///< uint8, of out's shape: 1 where dropout kept, else 0.
  std::vector<ConstTensor> operands = {};  ///< Of the binary post-ops. Each broadcasts to the logical shape.
  SoftmaxScales scales = {};
};

/// Three floating tensors of one shape. The backward takes the forward's options, except post-ops.
struct SoftmaxBackwardTensors {
  ConstTensor dy;  ///< The gradient of the forward's out.
  ConstTensor y;   ///< The softmax or its logarithm, before src_scale, dst_scale and dropout.
  Tensor dx;       ///< It may be dy or y itself.
  SoftmaxScales scales = {};
};

using SoftmaxPlan = Plan<SoftmaxTensors, SoftmaxOptions>;
using SoftmaxBackwardPlan = Plan<SoftmaxBackwardTensors, SoftmaxOptions>;

/// These two plan, allocate a workspace and run.
SEQKERN_API void softmax(const Context& context, const SoftmaxTensors& tensors,
                         const SoftmaxOptions& options = {});
SEQKERN_API void softmax_backward(const Context& context, const SoftmaxBackwardTensors& tensors,
                                  const SoftmaxOptions& options = {});

}  // namespace seqkern
