// A row's loss and gradient, in three passes of which only the first reads from memory. The other two
// prefetch half of the next row each.
#pragma once

#include "backend/loss_rules.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/powers.h"
#include "cpu/simd/shuffle.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class RowLoss {
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;
  static_assert(LossRowsProblem::kPitchStep % kWidth == 0);

 public:
  RowLoss(const LossRowsProblem& problem, int64_t row)
      : problem_(problem),
        row_(row),
        logits_(static_cast<Real*>(problem.logits) + row * problem.pitch),
        next_logits_(row + 1 < problem.rows ? logits_ + problem.pitch : logits_) {}

  void run() const {
    const int64_t label = problem_.table[row_].label;
    Real& loss = static_cast<Real*>(problem_.losses)[row_];
    if (label == LossRow::kIgnored) {
      loss = 0;
      __builtin_memset(logits_, 0, problem_.classes * sizeof(Real));
      return;
    }
    // The host has refused labels outside the vocabulary.
    const Real biased = logits_[label] + (problem_.bias ? static_cast<const Real*>(problem_.bias)[label] : 0);
    LogitTotals<double> totals = problem_.softcap > 0 ? finish_logits<true>() : finish_logits<false>();
    totals.uncapped = biased * problem_.logit_scale;
    totals.at_label = logits_[label];
    logits_[label] = -kInfinity<Real>;
    const V top = splat(static_cast<Real>(totals.top));
    const Powers<Real> powers(kLog2E<Real>);
    Real* const logits = logits_;
    const Real* const next = next_logits_;
    // The slope of a cap needs the logits again.
    const bool keeps_powers = problem_.wants_gradients && problem_.softcap == 0;
    totals.rest = sum_of([&](int64_t column) {
      __builtin_prefetch(next + column / 2, 0, 2);
      const V power = powers.of(load(logits + column) - top);
      if (keeps_powers) store(logits + column, power);
      return power;
    });
    const RowResult<double> result =
        result_of<double>(problem_, totals, static_cast<const Real*>(problem_.weights)[row_]);
    loss = static_cast<Real>(result.loss);
    if (!problem_.wants_gradients) return;
    with_stored_type<Real>(problem_.dtype,
                           [&]<class Stored>(Stored) { write_gradients<Stored>(totals, result, label); });
  }

 private:
  // Of vector_at(column) over the row. Short runs keep the error from growing with the vocabulary.
  template <class VectorAt>
  SEQKERN_HOST_INLINE double sum_of(VectorAt vector_at) const {
    constexpr int64_t kRun = 64 * kWidth;
    double total = 0;
    for (int64_t first = 0; first < problem_.classes; first += kRun) {
      V sum{};
      const int64_t end = lesser(first + kRun, problem_.classes);
      for (int64_t column = first; column < end; column += kWidth) sum += vector_at(column);
      total += sum_of_lanes(sum);
    }
    return total;
  }

  // Applies the bias, the scale and the cap in place, pads the row with -inf, and finds `top` and `sum`.
  template <bool kIsCapped>
  LogitTotals<double> finish_logits() const {
    Real* const logits = logits_;
    const auto* bias = static_cast<const Real*>(problem_.bias);
    const int64_t classes = problem_.classes;
    const auto cap = static_cast<Real>(problem_.softcap);
    const auto scale =
        static_cast<Real>(problem_.logit_scale * (kIsCapped ? 2 * kLog2E<double> / problem_.softcap : 1));
    const bool changes = kIsCapped || bias || scale != 1;
    V top = splat(-kInfinity<Real>);
    const double sum = sum_of([&](int64_t column) {
      V logit = load(logits + column);
      if (bias) logit += load(bias + column);
      logit *= scale;
      if constexpr (kIsCapped) logit = cap * tanh_base2(logit);
      V term = logit;
      if (column + kWidth > classes) [[unlikely]] {
        const auto exists = lane_numbers<Real>() < static_cast<Real>(classes - column);
        term = exists ? logit : V{};
        logit = exists ? logit : splat(-kInfinity<Real>);
      }
      if (changes || column + kWidth > classes) store(logits + column, logit);
      top = max(top, logit);
      return term;
    });
    return {.top = max_of_lanes(top), .rest = 0, .sum = sum, .at_label = 0, .uncapped = 0};
  }

  // Narrower gradients overwrite only what has been read: logits under a cap, and else their powers.
  template <class Stored>
  void write_gradients(const LogitTotals<double>& totals, const RowResult<double>& result,
                       int64_t label) const {
    const Real* const logits = logits_;
    auto* gradients = reinterpret_cast<Stored*>(logits_);
    const int64_t classes = problem_.classes;
    const Real* const next = next_logits_ + classes / 2;
    const bool is_capped = problem_.softcap > 0;
    const auto inverse_cap = static_cast<Real>(is_capped ? 1 / problem_.softcap : 0);
    const Powers<Real> powers(kLog2E<Real>);
    const V top = splat(static_cast<Real>(totals.top));
    const V factor = splat(static_cast<Real>(result.factor));
    const V offset = splat(static_cast<Real>(result.offset));
    for (int64_t column = 0; column < classes; column += kWidth) {
      __builtin_prefetch(next + column / 2, 0, 2);
      const V kept = load(logits + column);
      V gradient = multiply_add(is_capped ? powers.of(kept - top) : kept, factor, offset);
      if (is_capped) {
        const V tanh = kept * inverse_cap;
        gradient *= multiply_add(-tanh, tanh, splat(Real{1}));
      }
      store_as(gradients + column, gradient);
    }
    gradients[label] = Stored(static_cast<Real>(result.at_label));
  }

  const LossRowsProblem& problem_;
  int64_t row_;
  Real* logits_;
  const Real* next_logits_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
