// A row of the forward's result: how it is merged from parts, normalised and written.
#pragma once

#include "cpu/attention/score_rules.h"
#include "cpu/gemm/matrix.h"
#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

inline float logarithm(float x) { return __builtin_logf(x); }
inline double logarithm(double x) { return __builtin_log(x); }
inline float exponential(float x) { return __builtin_expf(x); }
inline double exponential(double x) { return __builtin_exp(x); }

// The softmax of a row divides by sum * e^reference. The two stay apart, as the log of the sum would be lost
// beside a reference such as the lowest f32.
template <class Real>
struct Normaliser {
  Real reference;
  Real sum;  // 0 for a row that sees nothing.
};

// Divides a row's weighted sum of values by its normaliser, and writes it and its log-sum-exp.
template <class Real, class Problem>
void write_result(const Problem& problem, int64_t item, int64_t head, int64_t query, const Real* values,
                  Normaliser<Real> normaliser) {
  const bool is_empty = normaliser.sum == 0;
  const Real factor = 1 / normaliser.sum;
  write_row<Real>(problem.out, problem.out.at(item, head, query), problem.value_dim,
                  [&](int64_t channel) { return is_empty ? Vec<Real>{} : load(values + channel) * factor; });
  if (!problem.lse) return;
  *static_cast<Real*>(problem.lse.at(item, head, query)) =
      is_empty ? -kInfinity<Real> : normaliser.reference + logarithm(normaliser.sum);
}

// Adds up the weighted values of `parts` parts of a row in the first of the two rows of `scratch`. Parts that
// are empty are not read. Thousands of small parts would each round the same way, so the sums are
// compensated.
template <class Real, class NormaliserOf, class ValuesOf>
Normaliser<Real> merge_parts(int64_t parts, NormaliserOf normaliser_of, ValuesOf values_of,
                             Matrix<Real> scratch, int64_t padded) {
  Normaliser<Real> total{-kLargest<Real>, 0};
  for (int64_t part = 0; part < parts; ++part) {
    const Normaliser<Real> normaliser = normaliser_of(part);
    if (normaliser.sum != 0 && normaliser.reference > total.reference) total.reference = normaliser.reference;
  }
  clear(scratch, 2, padded);
  Real* merged = scratch[0];
  Real* excess = scratch[1];
  double sum = 0;
  for (int64_t part = 0; part < parts; ++part) {
    const Normaliser<Real> normaliser = normaliser_of(part);
    if (normaliser.sum == 0) continue;
    const Real weight = exponential(normaliser.reference - total.reference);
    sum += weight * normaliser.sum;
    const Real* values = values_of(part);
    for (int64_t channel = 0; channel < padded; channel += kLanes<Real>) {
      const Vec<Real> before = load(merged + channel);
      const Vec<Real> term = multiply_add(splat(weight), load(values + channel), -load(excess + channel));
      const Vec<Real> after = before + term;
      const Vec<Real> error = (after - before) - term;
      store(merged + channel, after);
      store(excess + channel, error * 0 == 0 ? error : Vec<Real>{});  // An infinite sum stays infinite.
    }
  }
  return {total.reference, static_cast<Real>(sum)};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
