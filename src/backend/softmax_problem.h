// Softmax as back ends receive it: checked, with defaults filled in. These structs are trivially copyable and
// under 4 KiB, so a CUDA kernel can take them as parameters.
//
// The result may be the very same memory as an input, with the same element size and strides: read an element
// before writing it, and never after. When a kernel is chosen, an address tells only whether a tensor is
// present and how it is aligned.
#pragma once

#include <cstdint>

#include "backend/softmax_geometry.h"
#include "core/inline.h"
#include "core/views.h"
#include "seqkern/dropout.h"
#include "seqkern/softmax.h"

namespace seqkern {

// A number, or one floating element on the back end's device.
struct SoftmaxScale {
  double value = 1;
  const void* address = nullptr;
  DType dtype = DType::kF32;

  // Call it where the kernel runs.
  SEQKERN_INLINE double fetch() const { return address ? VectorView{address, dtype}.real(0) : value; }

  // The size of its binary exponent.
  SEQKERN_INLINE int exponent_size() const {
    const uint64_t magnitude = bits_as<uint64_t>(fetch()) << 1;
    const int exponent = magnitude == 0 ? 0 : static_cast<int>(magnitude >> 53) - 1023;
    return exponent < 0 ? -exponent : exponent;
  }
};

// max, min and clip pass a NaN on.
struct SoftmaxPostOp {
  PostOp::Kind kind = PostOp::kSum;
  DType dtype = DType::kF32;  // The operand's: one of the six.
  double alpha = 0;           // Also kSum's scale, and the w of a binary post-op that has no operand.
  double beta = 0;

  // Operands are never blocked, and hold nothing for padding. Strides are 0 where they broadcast.
  const void* operand = nullptr;
  int64_t axis_stride = 0;                                 // Per position.
  int64_t row_strides[SoftmaxGeometry::kMaxRowRank] = {};  // Per row dimension.

  SEQKERN_INLINE int64_t row_start(const SoftmaxGeometry& geometry, int64_t row) const {
    int64_t offset = 0;
    for (int d = geometry.row_rank - 1; d > 0; --d) {
      offset += row % geometry.dimensions[d].size * row_strides[d];
      row /= geometry.dimensions[d].size;
    }
    return offset + row * row_strides[0];
  }
};

// What the forward and the backward share.
struct SoftmaxCommon {
  SoftmaxGeometry geometry;
  const void* source = nullptr;
  void* result = nullptr;
  DType source_type = DType::kF32;
  DType result_type = DType::kF32;
  // The arithmetic is f32, unless the source, gradient or result is f64, or the scales need its range.
  bool in_f64 = false;
  // Where scales on a GPU decide that, the problem is launched in both types, and one of them does nothing.
  bool has_twin = false;
  bool log = false;

  // Of any sign. A dst_scale of 0 or a p outside [0, 1] can only come from a device, and makes all of the
  // result NaN, padding apart.
  SoftmaxScale logit_scale;
  SoftmaxScale src_scale;
  SoftmaxScale dst_scale;
  bool has_dropout = false;
  Dropout dropout;

  SEQKERN_INLINE bool has_scales_in_memory() const {
    return logit_scale.address || src_scale.address || dst_scale.address;
  }

  // Whether a scale, or a product or quotient of them, comes so near an end of f32's range that what
  // underflows there would show in the result. Call it where the kernel runs.
  SEQKERN_INLINE bool has_extreme_scales() const {
    constexpr int kMostBits = 100;
    return logit_scale.exponent_size() + src_scale.exponent_size() + dst_scale.exponent_size() > kMostBits;
  }

  SEQKERN_INLINE bool is_left_to_twin() const { return has_twin && has_extreme_scales() != in_f64; }
};

// v = softmax(source * logit_scale) or its logarithm; v *= src_scale; the post-ops; v /= dst_scale; dropout
// by `index`, which leaves exactly 0 even of a NaN; conversion, to integers with ties to even, saturation,
// and 0 for NaN. NaN or +inf after logit_scale makes a row all NaN. So does -inf throughout the row, unless
// inf_as_zero is set.
//
// The logarithm of a row's largest element keeps its relative accuracy however near 0 it is, as ONNX
// requires: take log1p of the sum without that element.
struct SoftmaxProblem : SoftmaxCommon {
  bool inf_as_zero = false;
  uint8_t* mask = nullptr;  // May be present with dropout.
  int post_op_count = 0;
  SoftmaxPostOp post_ops[kMaxPostOps];
};

// With y the source, and g the gradient after dropout (0 where dropped, else times 1 / (1 - p)):
//
//   result = c * y * (g - sum(g * y)), or with `log` c * (g - exp(y) * sum(g)),
//
// where c = logit_scale * src_scale / dst_scale. The three types are floating.
struct SoftmaxBackwardProblem : SoftmaxCommon {
  const void* gradient = nullptr;
  DType gradient_type = DType::kF32;
};

static_assert(sizeof(SoftmaxProblem) < 4096);

}  // namespace seqkern
