// The gradient of an additive mask that has both queries and keys. line_gradient.h has the other masks.
//
// A broadcast mask sums over items and heads that the main pass gives to different threads, so it has a pass
// of its own. A task owns one tile of the gradient, and visits all that is summed into it in a fixed order.
#pragma once

#include "cpu/attention/single_panel.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

// The items or the heads of a gradient, which may be summed over them.
struct GradientAxis {
  int64_t size;
  bool is_summed;

  int64_t tasks() const { return is_summed ? 1 : size; }

  // Takes this axis's digit off a task's number.
  Range take(int64_t& task) const {
    const int64_t index = task % tasks();
    task /= tasks();
    return {index, is_summed ? size : index + 1};
  }
};

inline bool is_matrix(const HeadsView& dmask) { return dmask.token_stride != 0 && dmask.channel_stride != 0; }

template <class Tiles>
class MaskGradient {
  using Real = typename Tiles::Real;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kKeys = Tiles::kTileKeys;

 public:
  MaskGradient(const AttentionBackwardProblem& problem, const MaskMap<Real>& map, const Threads& threads,
               WorkspaceCarver& carver)
      : problem_(problem),
        map_(map),
        threads_(threads),
        items_{problem.batch, problem.dmask.batch_stride == 0},
        heads_{problem.q_heads, problem.dmask.head_stride == 0},
        panels_{ceil_div(problem.q_len, kRows), false},
        tiles_{ceil_div(problem.k_len, kKeys), false} {
    if (is_matrix(problem.dmask))
      crew_.reserve(*this, threads.workers_for(tasks(), Pattern(problem).operations(2)), carver);
  }

  void run() const {
    if (is_matrix(problem_.dmask)) crew_.run(*this, threads_, tasks());
  }

 private:
  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const MaskGradient& job, WorkspaceCarver& carver)
        : job_(job),
          problem_(job.problem_),
          panel_(problem_, job.map_, carver),
          sums_(take_dense<Real>(carver, kKeys, kRows)),
          rows_(take_dense<Real>(carver, kRows, kKeys)) {}

    void prepare() const { panel_.prepare(); }

    void run(int64_t task) {
      const int64_t first_key = job_.tiles_.take(task).begin * kKeys;
      const int64_t number = job_.panels_.take(task).begin;
      const Range heads = job_.heads_.take(task);
      const Range items = job_.items_.take(task);
      const auto add = [&](const QueryPanel<Tiles>& panel, Range keys, Matrix<Real> gradients) {
        for (int64_t key = keys.begin; key < keys.end; ++key)
          add_lanes(gradients[key - keys.begin], sums_[key - first_key], panel.width);
      };
      clear(sums_, kKeys, kRows);
      for (int64_t item = items.begin; item < items.end; ++item) {
        for (int64_t head = heads.begin; head < heads.end; ++head)
          panel_.pass_over(problem_.sequence(item), head, number, {first_key, first_key + kKeys}, add);
      }
      write(items.begin, heads.begin, number * kRows, first_key);
    }

   private:
    void write(int64_t item, int64_t head, int64_t first_query, int64_t first_key) const {
      transpose(sums_, kKeys, kRows, rows_);
      for (int64_t row = 0; row < lesser(kRows, problem_.q_len - first_query); ++row) {
        write_row<Real>(problem_.dmask, problem_.dmask.at(item, head, first_query + row, first_key),
                        lesser(kKeys, problem_.k_len - first_key),
                        [&](int64_t key) { return load(&rows_(row, key)); });
      }
    }

    const MaskGradient& job_;
    const AttentionBackwardProblem& problem_;
    SinglePanel<Tiles> panel_;
    Matrix<Real> sums_;  // [key][query]
    Matrix<Real> rows_;  // [query][key]
  };

  int64_t tasks() const { return items_.tasks() * heads_.tasks() * panels_.tasks() * tiles_.tasks(); }

  const AttentionBackwardProblem& problem_;
  const MaskMap<Real>& map_;
  const Threads& threads_;
  GradientAxis items_;
  GradientAxis heads_;
  GradientAxis panels_;
  GradientAxis tiles_;
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
