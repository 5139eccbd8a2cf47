#pragma once

#include <cmath>
#include <numbers>

#include "cuda/exponential.cuh"

namespace seqkern::cuda::softmax {

__device__ __forceinline__ float quick_divide(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quick_divide(double a, double b) { return a / b; }

// The logit scale is split in a sign and a size. The peak is that of sign * x, which is exact, so the
// differences from it are as good as they can be however large x is.
template <class Real>
struct LogitScale {
  Real sign;
  Real size;

  __device__ __forceinline__ explicit LogitScale(Real scale)
      : sign(scale == 0  ? 0
             : scale < 0 ? -1
                         : 1),
        size(scale == 0 ? 1 : fabs(scale)) {}

  __device__ __forceinline__ Real slope() const { return size * std::numbers::log2e_v<Real>; }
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
