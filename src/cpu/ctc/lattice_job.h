// How threads divide the lattices of a loss or an alignment.
#pragma once

#include "cpu/ctc/lattice.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Takes each item through the steps of a Solver, which is made from (problem, carver) as a Lattice is:
//
//   start(item, span)
//   normalise(frames, buffer)      for all frames, in any order
//   advance(frames, positions)     for each tile, after those of earlier frames and of lower positions
//   finish(buffer)
//
// With enough items a thread takes one through all steps, in memory of its own. Otherwise the threads share
// each step, and go through the tiles as a wavefront. Every number is computed in the same way in both.
template <class Real, class Problem, class Solver>
class LatticeJob {
 public:
  LatticeJob(const Problem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem),
        threads_(threads),
        blocks_(ceil_div(problem.frames, kTileFrames)),
        strips_(ceil_div(problem.targets.max_labels + 1, kTilePositions)),
        workers_(threads.workers_for(problem.batch * greater(blocks_, 1), operations())),
        shares_items_(problem.batch < workers_),
        order_(carver.take<int64_t>(problem.targets.indices.rows)),
        spans_(carver.take<LabelSpan>(problem.batch)),
        turnstiles_(carver.take<Turnstile>(shares_items_ ? problem.batch : 0, blocks_)),
        solver_bytes_(bytes_of<Solver>()),
        buffer_bytes_(bytes_of<FrameBuffer<Real>>()),
        solvers_(carver.take<std::byte>(solver_bytes_, lesser(problem.batch, workers_))),
        buffers_(carver.take<std::byte>(buffer_bytes_, workers_)) {}

  void run() const {
    const IntegerTable& indices = problem_.targets.indices;
    LabelSpan span{.order = is_sorted(indices) ? nullptr : sort_entries(indices, order_)};
    for (int64_t item = 0; item < problem_.batch; ++item) {
      spans_[item] = span = label_span(problem_.targets, item, span);
    }
    if (shares_items_) return run_together();
    const int64_t share = problem_.batch / workers_;
    for_each_task(problem_.batch, [&](int worker, int64_t task) {
      // Neighbouring items lie side by side in each frame, and cores would fetch each other's gradients.
      const int64_t item = task < share * workers_ ? task % workers_ * share + task / workers_ : task;
      const Solver solver = solver_at(worker);
      const FrameBuffer<Real> buffer = buffer_of(worker);
      solver.start(item, spans_[item]);
      for (int64_t block = 0; block < blocks_; ++block) {
        solver.normalise(frames_of(block), buffer);
        for (int64_t strip = 0; strip < strips_; ++strip)
          solver.advance(frames_of(block), positions_of(strip));
      }
      solver.finish(buffer);
    });
  }

 private:
  void run_together() const {
    const int64_t batch = problem_.batch;
    for (int64_t item = 0; item < batch; ++item) solver_at(item).start(item, spans_[item]);
    __builtin_memset(static_cast<void*>(turnstiles_), 0, batch * blocks_ * sizeof(Turnstile));
    for_each_task(batch * blocks_, [&](int worker, int64_t task) {
      solver_at(task / blocks_).normalise(frames_of(task % blocks_), buffer_of(worker));
    });
    for_each_task(batch * strips_, [&](int worker, int64_t task) {
      const int64_t item = task % batch;
      const int64_t strip = task / batch;
      const Solver solver = solver_at(item);
      for (int64_t block = 0; block < blocks_; ++block) {
        Turnstile& turnstile = turnstiles_[item * blocks_ + block];
        turnstile.enter(strip);
        solver.advance(frames_of(block), positions_of(strip));
        turnstile.leave(strip);
      }
      if (strip == strips_ - 1) solver.finish(buffer_of(worker));
    });
  }

  template <class Body>
  void for_each_task(int64_t tasks, Body body) const {
    threads_.for_each(static_cast<int>(lesser(workers_, tasks)), tasks, body);
  }

  double operations() const {
    const int64_t per_frame = 1000 + 16 * problem_.classes + 64 * problem_.targets.max_labels;
    return static_cast<double>(problem_.batch * problem_.frames) * static_cast<double>(per_frame);
  }

  template <class Part>
  int64_t bytes_of() const {
    WorkspaceCarver sizes;
    const Part part(problem_, sizes);
    return static_cast<int64_t>(sizes.size());
  }

  Solver solver_at(int64_t index) const {
    WorkspaceCarver carver(solvers_ + index * solver_bytes_);
    return {problem_, carver};
  }

  FrameBuffer<Real> buffer_of(int worker) const {
    WorkspaceCarver carver(buffers_ + worker * buffer_bytes_);
    return {problem_, carver};
  }

  Range frames_of(int64_t block) const {
    return {block * kTileFrames, lesser((block + 1) * kTileFrames, problem_.frames)};
  }
  static Range positions_of(int64_t strip) { return {strip * kTilePositions, (strip + 1) * kTilePositions}; }

  const Problem& problem_;
  const Threads& threads_;
  int64_t blocks_;
  int64_t strips_;
  int workers_;
  bool shares_items_;
  int64_t* order_;
  LabelSpan* spans_;
  Turnstile* turnstiles_;
  int64_t solver_bytes_;
  int64_t buffer_bytes_;
  std::byte* solvers_;
  std::byte* buffers_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
