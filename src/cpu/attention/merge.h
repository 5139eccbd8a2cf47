// merge_attention.
#pragma once

#include "backend/attention_problem.h"
#include "cpu/attention/result_row.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class Merge {
  static constexpr int64_t kTaskRows = 64;
  static constexpr int64_t kPieceChannels = 256;  // A row is merged in pieces that fit the stack.

 public:
  Merge(const MergeAttentionProblem& problem, const Threads& threads, WorkspaceCarver& /*carver*/)
      : problem_(problem), threads_(threads) {}

  void run() const {
    const int64_t blocks = ceil_div(problem_.q_len, kTaskRows);
    const int64_t heads = problem_.batch * problem_.heads;
    const double numbers =
        static_cast<double>(heads * problem_.q_len * problem_.value_dim) * static_cast<double>(parts());
    threads_.run(threads_.workers_for(heads * blocks, 8 * numbers), heads * blocks,
                 [&](int /*worker*/, TaskQueue& queue) {
                   for (int64_t task = 0; queue.pop(task);) {
                     const int64_t first = task % blocks * kTaskRows;
                     for (int64_t query = first; query < lesser(first + kTaskRows, problem_.q_len); ++query) {
                       merge_row(task / blocks / problem_.heads, task / blocks % problem_.heads, query);
                     }
                   }
                 });
  }

 private:
  int64_t parts() const { return static_cast<int64_t>(problem_.outs.size()); }

  [[gnu::flatten]] void merge_row(int64_t item, int64_t head, int64_t query) const {
    const auto normaliser_of = [&](int64_t part) {
      const Real lse = *static_cast<const Real*>(heads_view(problem_.lses[part]).at(item, head, query));
      return Normaliser<Real>{lse, lse == -kInfinity<Real> ? Real{0} : Real{1}};
    };
    MergeAttentionProblem piece = problem_;
    // Without channels there is still the log-sum-exp to write.
    for (int64_t first = 0; first < greater(problem_.value_dim, 1); first += kPieceChannels) {
      piece.value_dim = lesser(kPieceChannels, problem_.value_dim - first);
      piece.out.data = problem_.out.at(0, 0, 0, first);
      const int64_t padded = round_up(piece.value_dim, kLanes<Real>);
      Real values[kPieceChannels];
      Real sums[2 * kPieceChannels];
      const auto values_of = [&](int64_t part) {
        const ConstHeadsView out = heads_view(problem_.outs[part]);
        read_row(out, out.at(item, head, query, first), piece.value_dim, values, padded);
        return values;
      };
      write_result(piece, item, head, query, sums,
                   merge_parts<Real>(parts(), normaliser_of, values_of, {sums, kPieceChannels}, padded));
    }
  }

  const MergeAttentionProblem& problem_;
  const Threads& threads_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
