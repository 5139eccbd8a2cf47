// The arithmetic of a linear cross-entropy that the CPU and CUDA share. opencl/loss/loss.cl repeats it.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): CUDA's overloads are in the global namespace.

#include "backend/loss_problem.h"

namespace seqkern {

// Solves a LossWeightsProblem, whose table has been copied if it is listed. Each of a team's threads calls
// this. A team has a thread's `rank`, its `size`, and a sum(value) and a max(value) that all threads get.
template <class Real, class Team>
SEQKERN_INLINE void weigh_rows(const LossWeightsProblem& problem, const Team& team) {
  auto* weights = static_cast<Real*>(problem.weights);
  Real largest = 0;
  for (int64_t row = team.rank; row < problem.rows; row += team.size) {
    if (!problem.listed) problem.table[row] = problem.labels.row_of(problem.first_token + row);
    const LossRow entry = problem.table[row];
    Real weight = entry.label == LossRow::kIgnored ? 0 : 1;
    if (weight != 0 && problem.dloss)
      weight = static_cast<Real>(problem.dloss.real(problem.dloss_axes.offset(entry.token)));
    weights[row] = weight;
    const Real size = weight < 0 ? -weight : weight;
    if (size > largest && size < INFINITY) largest = size;
  }
  largest = team.max(largest);
  const Real unit = largest > 0 ? largest : 1;
  for (int64_t row = team.rank; row < problem.rows; row += team.size)
    weights[row] = weights[row] / unit * static_cast<Real>(problem.lift);

  const bool counts = problem.divisor == 0 && problem.first_token == 0;
  int64_t kept = 0;
  for (int64_t token = team.rank; counts && token < problem.labels.tokens; token += team.size)
    kept += problem.labels.row_of(token).label != LossRow::kIgnored ? 1 : 0;
  const Real divisor = team.sum(static_cast<Real>(kept)) + static_cast<Real>(problem.divisor);
  if (team.rank != 0) return;
  Real& loss_scale = *static_cast<Real*>(problem.loss_scale);
  if (counts || problem.divisor > 0) loss_scale = divisor > 0 ? 1 / divisor : 1;
  *static_cast<Real*>(problem.gradient_scale) =
      static_cast<Real>(problem.factor / problem.lift * unit * loss_scale);
}

// What a row's logits come to, after the bias, the scale and the cap.
template <class Real>
struct LogitTotals {
  Real top;       // No logit is larger.
  Real rest;      // The sum of exp(logit - top) without the label's, so that a sure token keeps its digits.
  Real sum;       // Of all logits.
  Real at_label;  // NaN for a label outside the vocabulary.
  Real uncapped;  // The label's logit before the cap.
};

// A logit's gradient is factor * exp(logit - top) + offset, times the cap's slope. The label's is at_label.
template <class Real>
struct RowResult {
  Real loss;
  Real factor;
  Real offset;
  Real at_label;
};

template <class Real>
SEQKERN_INLINE RowResult<Real> result_of(const LossRowsProblem& problem, const LogitTotals<Real>& totals,
                                         Real weight) {
  const auto smoothing = static_cast<Real>(problem.label_smoothing);
  const auto classes = static_cast<Real>(problem.classes);
  const Real own = exp(totals.at_label - totals.top);
  Real loss = log1p(totals.rest + (own - 1)) + (1 - smoothing) * (totals.top - totals.at_label);
  if (smoothing > 0) loss += smoothing * (totals.top - totals.sum / classes);
  const Real factor = weight / (totals.rest + own);
  const Real offset = -weight * smoothing / classes;
  // The label's gradient is mostly the largest, so it avoids what cancels: p near 1, and 1 - tanh^2.
  const Real excess =
      own > totals.rest ? weight * smoothing - factor * totals.rest : factor * own - weight * (1 - smoothing);
  const Real stretch = problem.softcap > 0 ? cosh(totals.uncapped / static_cast<Real>(problem.softcap)) : 1;
  return {loss, factor, offset, (excess + offset) / (stretch * stretch)};
}

}  // namespace seqkern
