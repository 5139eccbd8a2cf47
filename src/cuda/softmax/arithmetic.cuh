#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "cuda/exponential.cuh"

namespace seqkern::cuda::softmax {

__device__ __forceinline__ float quick_divide(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quick_divide(double a, double b) { return a / b; }

// The logit scale is split in a sign and a size. The peak is that of sign * x, which is exact, so the
// differences from it are as good as they can be however large x is. Below a scale of 1 the sign is a
// half: no difference of halves overflows, and such a scale may keep a logarithm in range.
template <class Real>
struct LogitScale {
  Real sign;
  Real size;

  __device__ __forceinline__ explicit LogitScale(Real scale)
      : sign(scale == 0 ? 0 : copysign(fabs(scale) < 1 ? Real{0.5} : Real{1}, scale)),
        size(scale == 0 ? 1 : fabs(scale) * (fabs(scale) < 1 ? 2 : 1)) {}

  __device__ __forceinline__ Real slope() const {
    const Real product = size * std::numbers::log2e_v<Real>;
    // Only f64 takes scales that can overflow here.
    return sizeof(Real) == 8 && isinf(product) ? static_cast<Real>(DBL_MAX) : product;
  }

  __device__ __forceinline__ Real below(Real peak, Real x) const { return fma(x, sign, -peak); }
};

// A factor of a row's exponentials, or with `log` a term of their logarithms. `sum` leaves out the 1 of the
// peak, which only a row of all -inf lacks.
template <class Real>
__device__ __forceinline__ Real normaliser_of(Real sum, Real gain, bool log, bool inf_as_zero) {
  if (inf_as_zero && sum == -1) sum = 0;
  return log ? -log1p(sum) : quick_divide(gain, sum + 1);
}

// The backward's result. sum_of(i) is the sum of element i's row.
template <class Values, class SumOf, class Real>
__device__ __forceinline__ Values gradient_of(const Values& y, Values dy, SumOf sum_of, Real gain, bool log) {
  constexpr int kWidth = sizeof(Values) / sizeof(Real);
  if (log) {
    for (int i = 0; i < kWidth; ++i) dy[i] -= fast_exp2(y[i] * std::numbers::log2e_v<Real>) * sum_of(i);
  } else {
    for (int i = 0; i < kWidth; ++i) dy[i] = y[i] * (dy[i] - sum_of(i));
  }
  for (int i = 0; i < kWidth; ++i) dy[i] *= gain;
  return dy;
}

}  // namespace seqkern::cuda::softmax
