// What the backward knows of each query, for host and CUDA code alike.
//
// It usually takes these terms from the forward's lse and out. Three kinds of row are *refined* instead, by a
// pass over their keys:
// - A large lse is too coarse to give back the weights. Beside a mask of -1e9 it has lost their sum.
// - An out of 16 bits is too coarse for dout . out, from which the gradients of the weights differ only a
//   little where the values have a large mean or one weight is near 1.
// - Where all weights but one are tiny, even f32 leaves more noise in that difference than there is gradient.
//   That shows only if no other row has a larger one, so a call of few rows refines them all.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): only its names serve CUDA code too.

#include "backend/attention_problem.h"

namespace seqkern {

// A score is `unit` times what the kernels hold, and its weight is e^((held - shift) * unit) / 2^log_sum.
template <class Real>
struct alignas(4 * sizeof(Real)) QueryTerms {
  static constexpr auto kLog2E = static_cast<Real>(1.4426950408889634074);
  static constexpr auto kInfinity = static_cast<Real>(__builtin_huge_val());

  Real log_sum;
  Real delta;  // dout . out, less dlse
  Real shift;

  // Its weights and gradients are zero.
  SEQKERN_INLINE static QueryTerms of_empty_row() { return {kInfinity, 0, 0}; }

  SEQKERN_INLINE static QueryTerms of_lse(Real lse, Real unit) {
    const Real shift = unit > static_cast<Real>(1e-30) ? lse / unit : 0;
    return {static_cast<Real>(lse - double{shift} * unit) * kLog2E, 0, shift};
  }

  // This row's share of the gradient of its head's sink. An empty row with a finite lse has only that score.
  SEQKERN_INLINE Real sink_gradient(Real sink, Real lse, Real dlse, Real unit) const {
    if (lse == -kInfinity || sink == -kInfinity) return 0;
    if (log_sum == kInfinity) return dlse;
    // Far above all keys it has the whole weight, which a log_sum that large is too coarse to show.
    if (log_sum > 64 && sink >= lse) return -delta;
    return -delta * static_cast<Real>(::exp2((sink - double{shift} * unit) * kLog2E - log_sum));
  }
};

// What the refining pass adds up for a row. Its weights are relative to the maximum.
template <class Real>
struct RowTotals {
  Real maximum;  // As the kernels hold it.
  Real log_sum;  // In powers of two.
  Real mean_gradient;

  // With one more score, which has no value. A row without keys stays empty.
  SEQKERN_INLINE RowTotals with_sink(Real sink, Real unit) const {
    using Terms = QueryTerms<Real>;
    if (maximum == -Terms::kInfinity || sink == -Terms::kInfinity) return *this;
    const double lead = (sink - double{maximum} * unit) * Terms::kLog2E - log_sum;
    const double growth = (lead > 0 ? lead : 0) + ::log2(1 + ::exp2(lead > 0 ? -lead : lead));
    return {maximum, static_cast<Real>(log_sum + growth), static_cast<Real>(mean_gradient * ::exp2(-growth))};
  }
};

class Refinement {
 public:
  // `score_error` is how far the forward's scores may be from the backward's, relative to their size.
  SEQKERN_INLINE explicit Refinement(const AttentionBackwardProblem& problem, float score_error = 0)
      : has_coarse_out_(problem.out.element_size == 2 && !problem.out_remainder),
        refines_all_(has_coarse_out_ != 0 || problem.total_queries() * problem.q_heads <= kFewRows),
        largest_lse_(problem.q.element_size == 2 ? 2048 : 128),
        fixed_slack_(problem.q.element_size == 2   ? 0x1p-10F + 0x1p-15F * lesser_cap(problem.softcap)
                     : problem.q.element_size == 4 ? 0x1p-16F
                                                   : 0x1p-42F),
        relative_slack_(score_error + (problem.q.element_size == 8 ? 0x1p-51F : 0x1p-22F)) {}

  template <class Real>
  SEQKERN_INLINE bool is_coarse(Real lse) const {
    return lse > largest_lse_ || (lse < -largest_lse_ && lse != -QueryTerms<Real>::kInfinity);
  }

  template <class Real>
  SEQKERN_INLINE bool refines(Real lse) const {
    return refines_all_ != 0 ? lse != -QueryTerms<Real>::kInfinity : is_coarse(lse);
  }

  // The call may have only some of the keys that out and lse stand for, as in ring attention. Its own sum
  // then falls short of the lse by more than rounding explains, and the totals say nothing of the whole row.
  template <class Real>
  SEQKERN_INLINE QueryTerms<Real> refined(Real lse, const RowTotals<Real>& totals, Real unit) const {
    using Terms = QueryTerms<Real>;
    if (totals.maximum == -Terms::kInfinity) return Terms::of_empty_row();
    const Real given_log_sum = (lse - totals.maximum * unit) * Terms::kLog2E;
    const Real slack = (fixed_slack_ + relative_slack_ * (lse < 0 ? -lse : lse)) * Terms::kLog2E;
    if (given_log_sum > totals.log_sum + slack) return {given_log_sum, Terms::kInfinity, totals.maximum};
    return {totals.log_sum, totals.mean_gradient, totals.maximum};
  }

  // refined_terms() is called for a row that was refined. A delta there that is not finite counts as unknown.
  template <class Real, class RefinedTerms>
  SEQKERN_INLINE QueryTerms<Real> terms(Real lse, Real unit, Real dout_dot_out, Real dlse,
                                        RefinedTerms refined_terms) const {
    using Terms = QueryTerms<Real>;
    if (lse == -Terms::kInfinity) return Terms::of_empty_row();
    Terms own = Terms::of_lse(lse, unit);
    own.delta = dout_dot_out;
    if (refines(lse)) {
      const Terms found = refined_terms();
      if (is_coarse(lse)) own = {found.log_sum, own.delta, found.shift};
      // A good out only has its noise removed: keys that the call lacks may weigh too little to show in lse.
      const Real noise = own.delta * (sizeof(Real) == 8 ? 0x1p-44F : 0x1p-16F);
      const Real change = found.delta - own.delta;
      const bool agrees = (change < 0 ? -change : change) <= (noise < 0 ? -noise : noise);
      if (has_coarse_out_ != 0 || is_coarse(lse) ? found.delta - found.delta == 0 : agrees)
        own.delta = found.delta;
    }
    own.delta -= dlse;
    return own;
  }

 private:
  static constexpr int64_t kFewRows = 64;

  // A GPU's quick tanh errs in proportion to the cap, and serves no larger one than this.
  SEQKERN_INLINE static float lesser_cap(double cap) { return cap < 1024 ? static_cast<float>(cap) : 0; }

  // OpenCL C has a mirror of these, in opencl/attention/refine.cl.
  int32_t has_coarse_out_;
  int32_t refines_all_;
  float largest_lse_;  // Up to here, rounding it moves a weight by a tenth of the type's tolerance.
  float fixed_slack_;
  float relative_slack_;
};

}  // namespace seqkern
