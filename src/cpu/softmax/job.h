// Runs softmax's forward or backward, which are both a statistic of each row and then a result that uses it.
//
// A Pass is made from (problem, tiling, workers, carver), and has:
//
//   kStatistics, kKeptTiles                how many numbers describe a row, and how many matrices a tile has
//   prepare()                              fetches the scales
//   measure(tile, next, kept, statistics)  reads a tile; `next` is the one that will be read after it
//   combine(parts, count, total)           turns the statistics of parts of the rows into those of the whole
//   emit(tile, kept, statistics, total)    writes the tile's result
//   clear_padding(group)                   zeroes the result's padding
//
// Statistics are kStatistics arrays of SoftmaxTiling::padded_rows numbers.
#pragma once

#include "cpu/job.h"
#include "cpu/shares.h"
#include "cpu/simd/stream.h"
#include "cpu/softmax/tiling.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Pass>
class SoftmaxJob {
  using Real = typename Pass::Real;
  using Problem = typename Pass::Problem;

 public:
  SoftmaxJob(const Problem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        threads_(threads),
        tiling_(problem.geometry, Pass::kKeptTiles),
        statistics_size_(Pass::kStatistics * tiling_.padded_rows) {
    // A few microseconds, which is how long the last task keeps the other threads waiting.
    constexpr int64_t kTaskElements = 1 << 14;
    constexpr double kOperationsPerElement = 6;
    const double elements =
        static_cast<double>(problem.geometry.rows) * static_cast<double>(problem.geometry.length);
    workers_ = threads.workers_for(tiling_.groups * tiling_.spans, kOperationsPerElement * elements);
    task_groups_ = clamped(kTaskElements / (tiling_.tiles * tiling_.tile_size), 1,
                           ceil_div(tiling_.groups, 4 * workers_));
    if (is_split())
      span_statistics_ = carver.take<Real>(tiling_.groups, (tiling_.spans + 1) * statistics_size_);
    shares_.reserve(workers_, carver);
    crew_.reserve(*this, workers_, carver);
  }

  void run() {
    if (!is_split()) return run_step(Step::kWhole, ceil_div(tiling_.groups, task_groups_));
    run_step(Step::kMeasure, tiling_.groups * tiling_.spans);
    run_step(Step::kCombine, tiling_.groups);
    run_step(Step::kEmit, tiling_.groups * tiling_.spans);
  }

 private:
  enum class Step { kWhole, kMeasure, kCombine, kEmit };

  class Worker {
   public:
    struct Scope {};

    Worker(const SoftmaxJob& job, WorkspaceCarver& carver)
        : job_(job),
          tiling_(job.tiling_),
          pass_(job.problem_, tiling_, job.workers_, carver),
          statistics_(take_dense<Real>(carver, tiling_.span_tiles + 1, job.statistics_size_)),
          // A vector more, as a tile that is written in pieces is read past their ends.
          kept_(take_dense<Real>(carver, job.is_split() ? 1 : tiling_.tiles,
                                 Pass::kKeptTiles * tiling_.tile_size + kLanes<Real>)) {}

    void prepare() { pass_.prepare(); }

    void run(int64_t task) {
      if (job_.step_ == Step::kWhole) {
        run_groups({task * job_.task_groups_, lesser((task + 1) * job_.task_groups_, tiling_.groups)});
      } else if (job_.step_ == Step::kCombine) {
        const Matrix<Real> spans = job_.span_statistics(task);
        pass_.combine(spans, tiling_.spans, spans[tiling_.spans]);
      } else {
        run_span(task / tiling_.spans, task % tiling_.spans);
      }
    }

   private:
    void run_groups(Range groups) {
      Group next = tiling_.group(groups.begin);
      for (int64_t number = groups.begin; number < groups.end; ++number) {
        const Group group = next;
        if (number + 1 < tiling_.groups) next = tiling_.group(number + 1);
        if (tiling_.geometry.has_padding()) pass_.clear_padding(group);
        if (group.rows == 0) continue;
        const int64_t tiles = tiling_.tiles;
        for (int64_t tile = 0; tile < tiles; ++tile) {
          pass_.measure(tiling_.tile(group, tile),
                        tile + 1 < tiles ? tiling_.tile(group, tile + 1) : tiling_.tile(next, 0), kept_[tile],
                        statistics_[tile]);
        }
        Real* total = statistics_[tiles > 1 ? tiles : 0];
        if (tiles > 1) pass_.combine(statistics_, tiles, total);
        for (int64_t tile = 0; tile < tiles; ++tile) {
          pass_.emit(tiling_.tile(group, tile), kept_[tile], statistics_[tile], total);
        }
      }
    }

    // Nothing is kept from one step to the next, so the last one measures each tile again.
    void run_span(int64_t number, int64_t span) {
      const Group group = tiling_.group(number);
      const bool emits = job_.step_ == Step::kEmit;
      if (emits && span == 0) pass_.clear_padding(group);
      if (group.rows == 0) return;
      const Matrix<Real> spans = job_.span_statistics(number);
      const int64_t first = span * tiling_.span_tiles;
      const int64_t count = lesser(tiling_.span_tiles, tiling_.tiles - first);
      for (int64_t done = 0; done < count; ++done) {
        const Tile tile = tiling_.tile(group, first + done);
        pass_.measure(tile, tiling_.tile(group, first + lesser(done + 1, count - 1)), kept_[0],
                      statistics_[done]);
        if (emits) pass_.emit(tile, kept_[0], statistics_[done], spans[tiling_.spans]);
      }
      if (!emits) pass_.combine(statistics_, count, spans[span]);
    }

    const SoftmaxJob& job_;
    const SoftmaxTiling<Real>& tiling_;
    Pass pass_;
    Matrix<Real> statistics_;  // Of each tile, and then of all.
    Matrix<Real> kept_;
  };

  bool is_split() const { return tiling_.spans > 1; }

  // Of each span of a group, and then of all.
  Matrix<Real> span_statistics(int64_t group) const {
    return {span_statistics_ + group * (tiling_.spans + 1) * statistics_size_, statistics_size_};
  }

  void run_step(Step step, int64_t tasks) {
    step_ = step;
    shares_.deal(tasks);
    crew_.start(*this, threads_, 0, [this](Worker& worker, int index, TaskQueue& /*queue*/) {
      worker.prepare();
      shares_.draw(index, [&](int64_t task) { worker.run(task); });
      finish_streaming();
    });
  }

  const Problem& problem_;
  const Threads& threads_;
  SoftmaxTiling<Real> tiling_;
  int64_t statistics_size_;
  int64_t task_groups_;
  Real* span_statistics_ = nullptr;
  int workers_;
  TaskShares shares_;
  Crew<Worker> crew_;
  Step step_ = Step::kWhole;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
