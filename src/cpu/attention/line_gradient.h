// A gradient that sums the scores' into a line: that of the bias by distance, or of a mask that broadcasts
// over the queries or the keys.
//
// The panels of a line are dealt to a number of parts that follows from the shapes. A task adds up one part,
// and the parts are added in order.
#pragma once

#include "cpu/attention/mask_gradient.h"

namespace seqkern::cpu::SEQKERN_ISA {

enum class LineOf { kDistanceBias, kMask };

template <class Tiles>
class LineGradient {
  using Real = typename Tiles::Real;
  static constexpr int64_t kRows = Tiles::kPanelRows;
  static constexpr int64_t kWidth = kLanes<Real>;
  static constexpr int64_t kWantedTasks = 64;
  static constexpr int64_t kFewestRows = 64;  // In a part.

 public:
  // The first memory that it takes is for the sums, and does not depend on Tiles (see Pattern::continues).
  LineGradient(const AttentionBackwardProblem& problem, LineOf kind, const MaskMap<Real>& map,
               const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        map_(map),
        threads_(threads),
        is_by_distance_(kind == LineOf::kDistanceBias),
        target_(is_by_distance_            ? problem.ddistance_bias
                : is_matrix(problem.dmask) ? HeadsView{}
                                           : problem.dmask),
        items_{problem.batch, target_.batch_stride == 0},
        heads_{problem.q_heads, target_.head_stride == 0} {
    if (!target_) return;
    const int64_t rows = problem.total_queries() * problem.q_heads / lines();
    parts_ = clamped(kWantedTasks / lines(), 1, ceil_div(rows, kFewestRows));
    sums_ = take_dense<double>(carver, lines() * parts_, round_up(length(), kCacheLine / sizeof(double)));
    crew_.reserve(*this, threads.workers_for(lines() * parts_, Pattern(problem).operations(2)), carver);
  }

  void run() const {
    if (!target_) return;
    crew_.run(*this, threads_, lines() * parts_);
    for (int64_t line = 0; line < lines(); ++line) write(line);
  }

 private:
  class Worker {
   public:
    using Scope = typename Tiles::Scope;

    Worker(const LineGradient& job, WorkspaceCarver& carver)
        : job_(job), problem_(job.problem_), panel_(problem_, job.map_, carver) {}

    void prepare() const { panel_.prepare(); }

    void run(int64_t task) {
      const Pattern pattern(problem_);
      double* sums = job_.sums_[task];
      if (!pattern.continues()) fill(sums, job_.length(), 0.0);
      const int64_t part = task % job_.parts_;
      int64_t line = task / job_.parts_;
      const Range heads = job_.heads_.take(line);
      const Range items = job_.items_.take(line);
      const auto add = [&](const QueryPanel<Tiles>& panel, Range keys, Matrix<Real> gradients) {
        job_.is_by_key() ? add_by_key(panel, keys, gradients, sums)
                         : add_by_lane(panel, keys, gradients, sums);
      };
      // Taking turns evens out the work under a causal mask.
      for (int64_t item = items.begin, turn = 0; item < items.end; ++item) {
        const Sequence sequence = problem_.sequence(item);
        for (int64_t head = heads.begin; pattern.serves(sequence) && head < heads.end; ++head) {
          for (int64_t number = 0; number * kRows < sequence.q_len; ++number) {
            if (turn++ % job_.parts_ == part) panel_.pass_over(sequence, head, number, {0, INT64_MAX}, add);
          }
        }
      }
    }

   private:
    void add_by_key(const QueryPanel<Tiles>& panel, Range keys, Matrix<Real> gradients, double* sums) const {
      for (int64_t key = keys.begin; key < lesser(keys.end, problem_.k_len); ++key) {
        Vec<Real> sum{};
        for (int64_t lane = 0; lane < panel.width; lane += kWidth)
          sum += load(&gradients(key - keys.begin, lane));
        sums[key] += sum_of_lanes(sum);
      }
    }

    // Sums the tile's columns, or its diagonals.
    void add_by_lane(const QueryPanel<Tiles>& panel, Range keys, Matrix<Real> gradients, double* sums) const {
      const int64_t slant = job_.is_by_distance_ ? 1 : 0;
      const int64_t last = keys.size() - 1;
      Real lanes[Tiles::kTileKeys + kRows];
      fill(lanes, slant * last + panel.width, Real{});
      // Keys that lie a vector apart follow each other, so that a load finds what a single store has left.
      for (int64_t first = 0; first < kWidth; ++first) {
        for (int64_t key = first; key <= last; key += kWidth)
          add_lanes(gradients[key], lanes + slant * (last - key), panel.width);
      }
      for (int64_t lane = 0; lane < slant * last + panel.count; ++lane)
        sums[job_.place_of(panel.sequence, panel.query[0] + lane, keys.end - 1)] += lanes[lane];
    }

    const LineGradient& job_;
    const AttentionBackwardProblem& problem_;
    SinglePanel<Tiles> panel_;
  };

  bool is_by_key() const { return !is_by_distance_ && target_.channel_stride != 0; }
  bool is_by_query() const { return target_.token_stride != 0; }
  int64_t lines() const { return items_.tasks() * heads_.tasks(); }

  int64_t length() const {
    if (is_by_distance_) return problem_.distance_bias.columns();
    return is_by_key() ? problem_.k_len : is_by_query() ? problem_.q_len : 1;
  }

  // In a line that is not by key.
  int64_t place_of(const Sequence& sequence, int64_t query, int64_t key) const {
    return is_by_distance_ ? problem_.distance_bias.column(sequence, query, key) : is_by_query() ? query : 0;
  }

  void write(int64_t line) const {
    const Matrix<double> parts = sums_.from(line * parts_);
    const int64_t head = heads_.take(line).begin;
    HeadsView view = target_;
    if (is_by_query()) view.channel_stride = view.token_stride;
    write_row<Real>(view, view.at(items_.take(line).begin, head, 0), length(), [&](int64_t first) {
      Vec<Real> totals{};
      for (int64_t lane = 0; lane < lesser(kWidth, length() - first); ++lane) {
        double total = 0;
        for (int64_t part = 0; part < parts_; ++part) total += parts(part, first + lane);
        totals[lane] = static_cast<Real>(total);
      }
      return totals;
    });
  }

  const AttentionBackwardProblem& problem_;
  const MaskMap<Real>& map_;
  const Threads& threads_;
  bool is_by_distance_;
  HeadsView target_;  // Absent where there is nothing to do.
  GradientAxis items_;
  GradientAxis heads_;
  int64_t parts_ = 0;
  Matrix<double> sums_;  // A row for each part of each line.
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
