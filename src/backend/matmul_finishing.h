// The elementwise steps around a product, for one element: on the host, or in one thread of a CUDA kernel.
// opencl/matmul/finishing.cl has them in OpenCL C.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/matmul_problem.h"

namespace seqkern {

// The sum of (x - x_zero) (y - y_zero) over some terms, from those of x y, of x and of y. Words is uint32_t,
// or a vector of them: the steps may wrap around, but a part's true sum fits in int32.
template <class Words>
SEQKERN_INLINE Words without_zero_points(Words sum, uint32_t x_sum, Words y_sum, uint32_t terms,
                                         uint32_t x_zero, Words y_zero) {
  return sum - x_zero * y_sum - y_zero * (x_sum - terms * x_zero);
}

SEQKERN_INLINE uint32_t y_zero_point(const ZeroPoints& zeros, int64_t column) {
  return zeros.y + static_cast<uint32_t>(zeros.of_columns ? zeros.of_columns.integer(column) : 0);
}

SEQKERN_INLINE uint8_t quantised(float value, int32_t zero_point, DType dtype) {
  const float lowest = dtype == DType::kI8 ? INT8_MIN : 0;
  const float shifted = (std::isnan(value) ? 0 : rintf(value)) + static_cast<float>(zero_point);
  return static_cast<uint8_t>(static_cast<int32_t>(fminf(fmaxf(shifted, lowest), lowest + UINT8_MAX)));
}

template <class Total>
SEQKERN_INLINE void store_total(const MatmulPartsProblem& problem, int64_t offset, int64_t scaled,
                                Total total) {
  const MatmulProblem& product = problem.product;
  const double scale = product.scales ? product.scales.real(scaled) : product.scale;
  void* const out = product.out;
  double bias = product.bias ? product.bias.real(scaled) : -0.0;  // Which leaves a zero's sign.
  if (product.keeps_out && VectorView{product.keeps_out, problem.sum_dtype}.real(0) != 0)
    bias = VectorView{out, product.out_dtype, false, 1}.real(offset);
  const float value =
      static_cast<float>(total) * problem.unit * static_cast<float>(scale) + static_cast<float>(bias);
  switch (product.out_dtype) {
    case DType::kF64: static_cast<double*>(out)[offset] = static_cast<double>(total) * scale + bias; break;
    case DType::kF32: static_cast<float*>(out)[offset] = value; break;
    case DType::kF16: static_cast<Float16*>(out)[offset] = Float16(value); break;
    case DType::kBF16: static_cast<BFloat16*>(out)[offset] = BFloat16(value); break;
    case DType::kI32:
      static_cast<int32_t*>(out)[offset] = static_cast<int32_t>(total + product.zero_points.out);
      break;
    default:
      static_cast<uint8_t*>(out)[offset] = quantised(value, product.zero_points.out, product.out_dtype);
  }
}

// One result's sum in one part. `matrix` counts the batch items through all parts.
template <class Sum>
SEQKERN_INLINE Sum sum_in_part(const MatmulPartsProblem& problem, int64_t matrix, int64_t row,
                               int64_t column) {
  const MatmulProblem& product = problem.product;
  const int64_t line = matrix * product.m.size + row;
  const Sum sum = static_cast<const Sum*>(problem.sums)[line * product.n.size + column];
  if constexpr (std::is_integral_v<Sum>) {
    return static_cast<Sum>(without_zero_points<uint32_t>(
        sum, problem.x_sums ? problem.x_sums[line] : 0,
        problem.y_sums ? problem.y_sums[matrix * product.n.size + column] : 0, problem.terms,
        product.zero_points.x, y_zero_point(product.zero_points, column)));
  } else {
    return sum;
  }
}

// Takes `count` neighbours in one line, from the element with this row-major index on.
SEQKERN_INLINE void flip_bytes(const MatmulFlipProblem& problem, uint32_t index, int64_t count) {
  const MatmulProblem& copy = problem.copy;
  const auto length = static_cast<uint32_t>(copy.m.size);
  const MatmulOffsets line = copy.batches.offsets(index / length);
  const MatmulOffsets step = copy.m.stride;
  const uint8_t* source = static_cast<const uint8_t*>(copy.x) + line.x + index % length * step.x;
  uint8_t* target = static_cast<uint8_t*>(copy.out) + line.out + index % length * step.out;
  for (int64_t place = 0; place < count; ++place) target[place * step.out] = source[place * step.x] ^ 0x80;
}

}  // namespace seqkern
