// A matrix product as back ends receive it. The forward is one, and so is each gradient, so a back end has no
// backward. Transposes, vectors and broadcasting have all become strides:
//
//   out[b, m, n] = scale * sum over s and k of x[b, s, m, k] * y[b, s, k, n], plus bias
//
// b runs over `batches` and s over `sums`. The struct is trivially copyable, so a kernel can take it as a
// parameter. When a kernel is chosen, an address tells only how a tensor is aligned.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/views.h"

namespace seqkern {

// Distances in x, y and out, in elements.
struct MatmulOffsets {
  int64_t x = 0;
  int64_t y = 0;
  int64_t out = 0;
};

// One loop of the product. A stride may be negative, and in x and y also 0. It is 0 in a tensor that lacks
// the axis, and in all three if the size is 1.
struct MatmulAxis {
  int64_t size = 1;
  MatmulOffsets stride = {};
};

// Nested loops, outermost first. Each has a size of 2 or more, and no two could be merged into one.
struct MatmulAxes {
  static constexpr int kMost = kMaxRank - 2;

  int rank = 0;
  MatmulAxis axes[kMost] = {};

  SEQKERN_INLINE int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= axes[axis].size;
    return product;
  }

  // Of a row-major index below count().
  SEQKERN_INLINE MatmulOffsets offsets(int64_t index) const {
    MatmulOffsets sum;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t place = axis == 0 ? index : index % axes[axis].size;
      if (axis > 0) index /= axes[axis].size;
      sum.x += place * axes[axis].stride.x;
      sum.y += place * axes[axis].stride.y;
      sum.out += place * axes[axis].stride.out;
    }
    return sum;
  }
};

// The index by which MatmulProblem's scales and bias are read.
enum class ScaledAxis : uint8_t { kM, kN, kK };

// What stands for zero in integer operands, and in an integer result.
struct ZeroPoints {
  int32_t x = 0;
  int32_t y = 0;
  int32_t out = 0;
  VectorView of_columns = {};  // May be absent. Adds to y's, by n. On the host or the device.

  SEQKERN_INLINE bool has_y() const { return y != 0 || of_columns; }
  SEQKERN_INLINE bool has_operands() const { return x != 0 || has_y(); }
};

// The types are one of:
//
//   x            y      sums                          out
//   f64          f64    f64                           f64
//   f32          f32    f32                           f32
//   f16 or bf16  as x   f32                           as x, or f32
//   i8 or u8     i8     i32, exact                    f32, bf16, f16, i8, u8, or unscaled i32
//
// On the CPU either operand of a 16-bit product may be f32 instead. A GPU gets no f16 operands with scales by
// k, and only the shifts that it offers. The CPU gets no operand's zero point. ops/matmul_pieces.h sees
// to all that, to a y of u8, and to sums that are short enough for their type.
//
// An integer sum becomes f32, is scaled in f32, and for an i8 or u8 result is rounded to nearest even, with
// NaN as 0, given its zero point, and saturated. out overlaps nothing, and every element of it is written
// once, rounded once.
struct MatmulProblem {
  const void* x;
  const void* y;
  void* out;
  DType x_dtype;
  DType y_dtype;
  DType out_dtype;

  // m and n are at least 1. k may be 0: then there are no `sums`, x and y must not be read, and sums are 0.
  // Any of the strides may be the one that is 1, or none of them, in out too.
  MatmulAxis m;  // stride.y is 0.
  MatmulAxis n;  // stride.x is 0.
  MatmulAxis k;  // stride.out is 0.

  // By falling size of stride.out. An axis along which y is shared has become part of m wherever the strides
  // allow it, and likewise for x and n. Those that remain have a stride of 0 in the shared operand.
  MatmulAxes batches;

  // Only in gradients: the batch axes along which the operand was broadcast, where they could not become part
  // of k. stride.out is 0.
  MatmulAxes sums;

  double scale;  // Finite. 1 where `scales` is present, and for an i32 result.

  // May be absent. Of any floating type, on the host or the device; a stride of 0 is one value for all. By m
  // or n it scales the finished sum. By k, which comes only with floating operands, it scales each term.
  VectorView scales;
  ScaledAxis scaled_axis;

  // Whether f32 operands stand for 16-bit ones, and so need f32's range but not its precision.
  bool may_use_tf32 = false;

  VectorView bias = {};  // May be absent. As the scales, but never by k, nor for an i32 result.
  ZeroPoints zero_points = {};

  // May be null. One value on the device, in the floating type of the sums, as is then the one scale. If it
  // is 1, out has that type and the result is added to it. If it is 0, out is not read.
  const void* keeps_out = nullptr;

  // The product that gives the same out by swapping rows and columns, and x and y. A u8 operand is then y.
  // The operands' zero points are not swapped.
  SEQKERN_INLINE MatmulProblem transposed() const {
    MatmulProblem other = *this;
    other.x = y;
    other.y = x;
    other.x_dtype = y_dtype;
    other.y_dtype = x_dtype;
    other.m = swapped(n);
    other.n = swapped(m);
    other.k = swapped(k);
    for (MatmulAxis& axis : other.batches.axes) axis = swapped(axis);
    for (MatmulAxis& axis : other.sums.axes) axis = swapped(axis);
    if (scaled_axis == ScaledAxis::kM) other.scaled_axis = ScaledAxis::kN;
    if (scaled_axis == ScaledAxis::kN) other.scaled_axis = ScaledAxis::kM;
    return other;
  }

 private:
  SEQKERN_INLINE static MatmulAxis swapped(const MatmulAxis& axis) {
    return {axis.size, {axis.stride.y, axis.stride.x, axis.stride.out}};
  }
};

SEQKERN_INLINE int64_t count_results(const MatmulProblem& problem) {
  return problem.batches.count() * problem.m.size * problem.n.size;
}

// How many values a vector has: none, one for all, or one for each index of its axis.
SEQKERN_INLINE int64_t count_values(const MatmulProblem& problem, const VectorView& vector, ScaledAxis axis) {
  if (!vector) return 0;
  if (vector.stride == 0) return 1;
  if (axis == ScaledAxis::kK) return problem.k.size;
  return axis == ScaledAxis::kM ? problem.m.size : problem.n.size;
}

SEQKERN_INLINE int64_t count_scales(const MatmulProblem& problem) {
  return count_values(problem, problem.scales, problem.scaled_axis);
}

SEQKERN_INLINE int64_t count_biases(const MatmulProblem& problem) {
  return count_values(problem, problem.bias, problem.scaled_axis);
}

SEQKERN_INLINE int64_t count_zero_points(const MatmulProblem& problem) {
  return count_values(problem, problem.zero_points.of_columns, ScaledAxis::kN);
}

// Whether a bias, any zero point or the old out takes part.
SEQKERN_INLINE bool is_shifted(const MatmulProblem& problem) {
  return problem.bias || problem.zero_points.has_operands() || problem.zero_points.out != 0 ||
         problem.keeps_out;
}

// Adds parts of a product's sums to running totals, which are exact for integers and as good as f64's
// otherwise. After the last parts it finishes the totals and writes them to the product's out, which has
// fewer than 2^31 elements.
struct MatmulPartsProblem {
  // Gives out, its axes, bias, zero points and scales, none by k. A batch axis may have a size of 1.
  MatmulProblem product;
  const void* sums;  // Row-major (parts, batches, m, n).
  DType sum_dtype;   // i32, f32 or f64
  int64_t parts;
  void* totals;  // 8 bytes for each result, in the back end's own form.
  bool is_first;
  bool is_last;

  // What the operands' zero points need. Each is null where the other operand has none.
  const uint32_t* x_sums = nullptr;  // Row-major (parts, batches, m).
  const uint32_t* y_sums = nullptr;  // Row-major (parts, batches, n).
  uint32_t terms = 0;                // Of each part.

  float unit = 1;  // A first step of the scale.

  // Whether there is more to do than to add and to scale.
  SEQKERN_INLINE bool is_elaborate() const { return is_shifted(product) || unit != 1; }
};

// Copies u8 to i8, less 128: copy.out[b, m] = copy.x[b, m] - 128. There are fewer than 2^31 elements.
struct MatmulFlipProblem {
  MatmulProblem copy;
};

}  // namespace seqkern
