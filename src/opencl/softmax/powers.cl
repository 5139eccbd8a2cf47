// The forward's arithmetic on a batch of vectors.
#define HAS_PEAK 1
#include "softmax/totals.cl"

// Multiplying x by only the sign of the scale is exact, so that its differences from the peak are as good as
// they can be however large it is. Below a scale of 1 the sign is a half: no difference of halves overflows,
// and such a scale may keep a logarithm in range.
typedef struct {
  real sign, size;
  real slope;  // The size, for powers of 2.
} LogitScale;

INLINE LogitScale split_scale(real scale) {
  const bool halves = fabs(scale) < 1;
  const real size = scale == 0 ? 1 : fabs(scale) * (halves ? 2 : 1);
  // Only f64 takes scales that can overflow here.
  const LogitScale split = {((scale > 0) - (scale < 0)) * (halves ? CONSTANT(0.5) : 1), size,
                            TYPE == DTYPE_F64 && isinf(size * LOG2_E) ? REAL_MAX : size * LOG2_E};
  return split;
}

// NaN is ignored by the peak, and shows in the sum.
INLINE Rows peak_of(const real4* x) {
  real4 peaks = -REAL_MAX;
  UNROLL for (int i = 0; i < BATCH; ++i) peaks = fmax(peaks, x[i]);
  return peak_by_row(peaks);
}

// The terms of the peak and its equals are counted apart.
typedef struct {
  Rows ones, others;
} Powers;

INLINE Powers add_powers(const real4* x, Rows peak, real slope) {
  real4 ones = 0;
  real4 others = 0;
  UNROLL for (int i = 0; i < BATCH; ++i) {
    const real4 term = power_of_2((x[i] - peak) * slope);
    const real4 one = term == 1 ? (real4)(1) : (real4)(0);
    ones += one;
    others += term - one;
  }
  const Powers powers = {sum_by_row(ones), sum_by_row(others)};
  return powers;
}

// A factor of the row's exponentials, or a term of its logarithms. Only a row of -inf lacks its peak's 1.
INLINE Rows normaliser_of(Summary total, real gain, bool log, bool inf_as_zero) {
  const Rows sum = inf_as_zero ? (total.sum == -1 ? (Rows)(0) : total.sum) : total.sum;
  return log ? -log1p(sum) : gain / (sum + 1);
}

INLINE real4 normalised(real4 below_peak, LogitScale scale, Rows normaliser, real gain, bool log) {
  return log ? (below_peak * scale.size + normaliser) * gain
             : power_of_2(below_peak * scale.slope) * normaliser;
}
