// The elementwise steps around a product, for one element: on the host, or in one thread of a CUDA kernel.
// opencl/matmul/direct.cl has them in OpenCL C.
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
  const double bias = product.bias ? product.bias.real(scaled) : -0.0;  // Which leaves a zero's sign.
  const float value =
      static_cast<float>(total) * problem.unit * static_cast<float>(scale) + static_cast<float>(bias);
  void* const out = product.out;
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

// `index` is the result's place among the row-major sums of a part.
template <class Sum, class Total>
SEQKERN_INLINE void finish_result(const MatmulPartsProblem& problem, uint32_t index) {
  const MatmulProblem& product = problem.product;
  const auto rows = static_cast<uint32_t>(product.m.size);
  const auto columns = static_cast<uint32_t>(product.n.size);
  const uint32_t column = index % columns;
  const uint32_t row = index / columns % rows;
  const uint32_t item = index / columns / rows;
  const int64_t items = product.batches.count();
  auto* const totals = static_cast<Total*>(problem.totals);
  Total total = problem.is_first ? 0 : totals[index];
  for (int64_t part = 0; part < problem.parts; ++part) {
    const int64_t matrix = part * items + item;
    Sum sum = static_cast<const Sum*>(problem.sums)[(matrix * rows + row) * columns + column];
    if constexpr (std::is_integral_v<Sum>) {
      sum = static_cast<Sum>(without_zero_points<uint32_t>(
          sum, problem.x_sums ? problem.x_sums[matrix * rows + row] : 0,
          problem.y_sums ? problem.y_sums[matrix * columns + column] : 0, problem.terms,
          product.zero_points.x, y_zero_point(product.zero_points, column)));
    }
    total += sum;
  }
  if (!problem.is_last) {
    totals[index] = total;
    return;
  }
  store_total(problem,
              product.batches.offsets(item).out + row * product.m.stride.out + column * product.n.stride.out,
              product.scaled_axis == ScaledAxis::kM ? row : column, total);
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
