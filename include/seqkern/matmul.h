// Matrix multiplication under NumPy's broadcasting rules. docs/matmul.md defines what is computed.
#pragma once

#include <cstdint>
#include <optional>

#include "seqkern/context.h"
#include "seqkern/export.h"
#include "seqkern/plan.h"
#include "seqkern/tensor.h"

namespace seqkern {

struct MatmulOptions {
  bool trans_x = false;  ///< Swaps the last two dimensions. Ignored for a vector.
  bool trans_y = false;
  double scale = 1;
  /// Subtracted from an integer operand, and in the range of its type.
  int64_t x_zero_point = 0;
  int64_t y_zero_point = 0;
  int64_t out_zero_point = 0;  ///< Added to an integer result after rounding, and in the range of its type.
};

/// out = scale * op(x) @ op(y) + bias. The type of `out` chooses that of the result.
struct MatmulTensors {
  ConstTensor x;  ///< (..., M, K) or (K)
  ConstTensor y;  ///< (..., K, N) or (K)
  Tensor out;     ///< Of matmul_shape(x.shape, y.shape)
  /// Floating, in place of the option: a value for each index of out's last dimension, or one for all. It may
  /// be on the host whatever the context.
  std::optional<ConstTensor> scale = {};
  std::optional<ConstTensor> bias = {};  ///< Floating, and shaped and placed as a scale may be.
  /// Integers, in place of the option: one for each column of y, or one for all. They may be on the host
  /// whatever the context. On a device they have y's type.
  std::optional<ConstTensor> y_zero_point = {};
};

/// Only the gradients that are given are overwritten. Each has the shape and type of its operand.
struct MatmulBackwardTensors {
  ConstTensor dout;  ///< Of a type that the result can have
  ConstTensor x;
  ConstTensor y;
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dy = {};
  std::optional<ConstTensor> scale = {};
  /// A value for each index of dout's last dimension, in dout's type or, if that has 16 bits, in f32.
  std::optional<Tensor> dbias = {};
};

using MatmulPlan = Plan<MatmulTensors, MatmulOptions>;
using MatmulBackwardPlan = Plan<MatmulBackwardTensors, MatmulOptions>;

/// The shape of the result. A ValueError if the operands do not fit each other.
SEQKERN_API Dims matmul_shape(const Dims& x, const Dims& y, const MatmulOptions& options = {});

/// These two plan, allocate a workspace and run.
SEQKERN_API void matmul(const Context& context, const MatmulTensors& tensors,
                        const MatmulOptions& options = {});
SEQKERN_API void matmul_backward(const Context& context, const MatmulBackwardTensors& tensors,
                                 const MatmulOptions& options = {});

}  // namespace seqkern
