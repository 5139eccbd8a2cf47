// The gradient of the sinks. The main pass leaves each row's term, and these are added in order.
#pragma once

#include "cpu/attention/score_gradients.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Tiles>
class SinkGradient {
  using Real = typename Tiles::Real;

 public:
  // Its memory does not depend on Tiles (see Pattern::continues).
  SinkGradient(const AttentionBackwardProblem& problem, WorkspaceCarver& carver)
      : problem_(problem),
        sums_(carver.take<double>(problem.dsinks ? problem.q_heads : 0)),
        terms_(take_dense<Real>(carver, problem.dsinks ? problem.total_queries() : 0, problem.q_heads)) {}

  // After the panel's terms have been loaded. `unit` is as in QueryTerms.
  void put(const GradientPanel<Tiles>& panel, Real unit) const {
    for (int64_t row = 0; problem_.dsinks && row < panel.count; ++row) {
      const QueryTerms<Real> terms{panel.log_sum[row], panel.delta[row], panel.shift[row]};
      const Real dlse = problem_.dlse ? *static_cast<const Real*>(panel.row_in(problem_.dlse, row)) : 0;
      terms_(panel.sequence.first_query + panel.query[row], panel.head[row]) =
          terms.sink_gradient(sink_of<Real>(problem_, panel, row), panel.lse[row], dlse, unit);
    }
  }

  void write(const Pattern& pattern) const {
    if (!problem_.dsinks) return;
    if (!pattern.continues()) __builtin_memset(sums_, 0, problem_.q_heads * sizeof(double));
    for (int64_t index = 0; index < problem_.batch; ++index) {
      const Sequence sequence = pattern.sequence(index);
      for (int64_t query = 0; pattern.serves(sequence) && query < sequence.q_len; ++query) {
        for (int64_t head = 0; head < problem_.q_heads; ++head)
          sums_[head] += terms_(sequence.first_query + query, head);
      }
    }
    for (int64_t head = 0; head < problem_.q_heads; ++head) {
      write_row<Real>(problem_.dsinks, problem_.dsinks.at(0, head, 0), 1,
                      [&](int64_t /*channel*/) { return splat(static_cast<Real>(sums_[head])); });
    }
  }

 private:
  const AttentionBackwardProblem& problem_;
  double* sums_;
  Matrix<Real> terms_;  // [query of the call][head]
};

}  // namespace seqkern::cpu::SEQKERN_ISA
