// A row of a result: how it is merged from parts, normalised and written.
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
  Real sum;                // 0 for a row that sees nothing.
  Real rounded_sum = sum;  // Of the weights as the product with the values took them.
  Real damping = 1;        // A power of two that the weighted values have been multiplied by.

  // With one more score, which has no value. Only write_result takes the damping that this leaves.
  Normaliser with_sink(Real sink) const {
    if (sum == 0) return {sink, 1};
    if (sink <= reference) {
      const Real weight = exponential(sink - reference);
      return {reference, sum + weight, rounded_sum + weight, damping};
    }
    const Real decay = exponential(reference - sink);
    return {sink, sum * decay + 1, rounded_sum * decay + 1, damping * exponential(sink - reference)};
  }
};

// Values near the largest number overflow in a weighted sum that is not normalised yet. A kernel that finds
// this sums them again, with weights that are smaller by this factor.
template <class Real>
Real damping_for(const Sequence& sequence) {
  const int key_bits = 64 - __builtin_clzll(greater(sequence.key_count, 1));
  return static_cast<Real>(__builtin_ldexp(1, -key_bits - 1 - static_cast<int>(kReferenceSlack)));
}

template <class Real>
bool is_finite(Matrix<Real> matrix, int64_t rows, int64_t columns) {
  BitsOf<Vec<Real>> is_not{};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes<Real>)
      is_not |= load(&matrix(row, column)) * 0 != 0;
  }
  return !any(is_not);
}

// `view` may be absent.
template <class Real>
void write_zeros(const HeadsView& view, int64_t origin, int64_t head, Range tokens, int64_t channels) {
  for (int64_t token = tokens.begin; view && token < tokens.end; ++token)
    write_row<Real>(view, view.at(origin, head, token), channels,
                    [](int64_t /*channel*/) { return Vec<Real>{}; });
}

// Divides a row's weighted sum of values by its normaliser, and writes it and its log-sum-exp.
template <class Real, class Problem>
void write_result(const Problem& problem, int64_t item, int64_t head, int64_t query, const Real* values,
                  Normaliser<Real> normaliser, Real sink = -kInfinity<Real>) {
  const bool is_empty = normaliser.sum == 0;
  if (sink != -kInfinity<Real>) normaliser = normaliser.with_sink(sink);
  Real factor = is_empty ? 0 : 1 / (normaliser.sum * normaliser.damping);
  if constexpr (std::is_same_v<Problem, AttentionProblem> && std::is_same_v<Real, float>) {
    if (problem.wants_exact_out()) {
      const Real exact_factor = is_empty ? 0 : 1 / (normaliser.rounded_sum * normaliser.damping);
      if (const HeadsView& view = problem.out_remainder) {
        with_stored_type<Real>(problem.dtype, [&]<class Stored>(Stored) {
          const auto remainders = [&](int64_t channel) {
            Stored rounded[kLanes<Real>];
            store_as(rounded, load(values + channel) * factor);
            return is_empty ? Vec<Real>{} : load(values + channel) * exact_factor - load_as<Real>(rounded);
          };
          write_elements<Real>(static_cast<BFloat16*>(view.at(item, head, query)), view.channel_stride,
                               problem.value_dim, remainders);
        });
      } else {
        factor = exact_factor;
      }
    }
  }
  write_row<Real>(problem.out, problem.out.at(item, head, query), problem.value_dim,
                  [&](int64_t channel) { return is_empty ? Vec<Real>{} : load(values + channel) * factor; });
  if (!problem.lse) return;
  *static_cast<Real*>(problem.lse.at(item, head, query)) =
      is_empty ? sink : normaliser.reference + logarithm(normaliser.sum);
}

// Adds up the weighted values of `parts` parts of a row in the first of the two rows of `scratch`. Empty
// parts are not read. Thousands of small parts would each round the same way, so the sums are compensated.
template <class Real, class NormaliserOf, class ValuesOf>
Normaliser<Real> merge_parts(int64_t parts, NormaliserOf normaliser_of, ValuesOf values_of,
                             Matrix<Real> scratch, int64_t padded) {
  Normaliser<Real> total{-kLargest<Real>, 0};
  double bound = 0;  // On the sum.
  for (int64_t part = 0; part < parts; ++part) {
    const Normaliser<Real> normaliser = normaliser_of(part);
    if (normaliser.sum != 0 && normaliser.reference > total.reference) total.reference = normaliser.reference;
    bound += normaliser.sum;
  }
  int exponent = 0;
  __builtin_frexp(bound, &exponent);
  total.damping = static_cast<Real>(__builtin_ldexp(1, -exponent));
  clear(scratch, 2, padded);
  Real* merged = scratch[0];
  Real* excess = scratch[1];
  double sum = 0;
  double rounded_sum = 0;
  for (int64_t part = 0; part < parts; ++part) {
    const Normaliser<Real> normaliser = normaliser_of(part);
    if (normaliser.sum == 0) continue;
    const Real weight = exponential(normaliser.reference - total.reference);
    sum += weight * normaliser.sum;
    rounded_sum += weight * normaliser.rounded_sum;
    const Vec<Real> factor = splat(weight * (total.damping / normaliser.damping));
    const Real* values = values_of(part);
    for (int64_t channel = 0; channel < padded; channel += kLanes<Real>) {
      const Vec<Real> before = load(merged + channel);
      const Vec<Real> term = multiply_add(factor, load(values + channel), -load(excess + channel));
      const Vec<Real> after = before + term;
      const Vec<Real> error = (after - before) - term;
      store(merged + channel, after);
      store(excess + channel, error * 0 == 0 ? error : Vec<Real>{});  // An infinite sum stays infinite.
    }
  }
  return {total.reference, static_cast<Real>(sum), static_cast<Real>(rounded_sum), total.damping};
}

}  // namespace seqkern::cpu::SEQKERN_ISA
