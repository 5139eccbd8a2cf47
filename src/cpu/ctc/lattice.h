// What the loss and the alignment share: an item's lattice of frames and states, and how threads divide it.
//
// Position i of an item with L labels holds two states: label i, and the blank before it. Position L has only
// the last blank. Blanks and labels lie in separate arrays, so that a vector's lanes all follow one rule.
#pragma once

#include "backend/ctc_labels.h"
#include "cpu/ctc/frames.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

// The recursion goes tile by tile. A tile's states stay in the level 1 cache.
inline constexpr int64_t kTileFrames = 16;
inline constexpr int64_t kTilePositions = 256;

// The lanes of `vector` moved up by one, with the last of `below` coming in.
template <class V>
SEQKERN_HOST_INLINE V shift_up(V below, V vector) {
  return shuffle<[](int lane) { return lane + kLanes<Element<V>> - 1; }>(below, vector, LaneIndices<V>{});
}

// The lanes of `vector` moved down by one, with the first of `above` coming in.
template <class V>
SEQKERN_HOST_INLINE V shift_down(V vector, V above) {
  return shuffle<[](int lane) { return lane + 1; }>(vector, above, LaneIndices<V>{});
}

// An item whose logits are of the kind that Real serves, and whose states are of type State. It only refers
// to its part of the workspace, so that several threads can each have one for the same item.
template <class Real, class State>
class Lattice {
 public:
  using Flag = Element<BitsOf<Vec<State>>>;
  static constexpr int64_t kWidth = kLanes<State>;

  Lattice(const CtcInputs& inputs, const CtcTargets& targets, WorkspaceCarver& carver)
      : inputs_(inputs),
        targets_(targets),
        capacity_(round_up(targets.max_labels + 1, kWidth)),
        item_(carver.take<Item>(1)),
        offsets_(carver.take<int64_t>(capacity_)),
        classes_(carver.take<int32_t>(capacity_)),
        may_skip_(carver.take<Flag>(capacity_)),
        sums_(carver.take<FrameSum<Real>>(inputs.frames)) {}

  void read_labels(int64_t item, const LabelSpan& span) const {
    int64_t count = 0;
    int64_t last = -1;
    const auto append = [&](int64_t label) {
      if (count == capacity_) return;  // Only for an infeasible item.
      classes_[count] = static_cast<int32_t>(label);
      offsets_[count] = label * inputs_.logits.class_stride;
      may_skip_[count++] = label != last || !targets_.merge_repeated ? -1 : 0;
      last = label;
    };
    const LabelCounts counts = for_each_label(targets_, span, [&](int64_t, int64_t label) { append(label); });
    while (count < capacity_) append(inputs_.blank);
    const int64_t frames = inputs_.frames_of(item);
    const bool is_feasible = counts.needed_frames <= frames;
    *item_ = {item, is_feasible ? frames : 0, is_feasible ? counts.labels : 0, is_feasible};
  }

  // An infeasible item has no frames and no labels.
  bool is_feasible() const { return item_->is_feasible; }
  int64_t item() const { return item_->index; }
  int64_t frames() const { return item_->frames; }
  int64_t labels() const { return item_->labels; }
  int64_t positions() const { return round_up(labels() + 1, kWidth); }
  int64_t capacity() const { return capacity_; }

  // By position: its label, where that lies in a frame of the logits, and whether a path may come to it
  // straight from the label before.
  const int32_t* classes() const { return classes_; }
  const int64_t* offsets() const { return offsets_; }
  const Flag* may_skip() const { return may_skip_; }

  // The whole vectors around the positions that a path can be in at a frame. States outside that are left
  // stale, and those inside do not depend on them.
  Range band(int64_t frame) const {
    return {round_down(greater(labels() - frames() + frame, 0), kWidth),
            round_up(lesser(frame, labels()) + 1, kWidth)};
  }

  // Finds the frames' sums. With a gradient it writes their softmax to it, or zeros past the item's frames.
  void normalise(Range frames, const FrameBuffer<Real>& buffer, const FramesView& grad = {}) const {
    const int64_t end = clamped(this->frames(), frames.begin, frames.end);
    const int64_t lead = 1 + 256 / (inputs_.classes + 1);  // About a kilobyte ahead.
    for (int64_t frame = frames.begin; frame < end; ++frame) {
      const Real top = buffer.read(frame, item());
      sums_[frame] = buffer.exponentiate(top, lesser(frame + lead, this->frames() - 1), item(), grad);
      if (grad) buffer.write(grad, frame, item(), static_cast<Real>(1 / sums_[frame].sum));
    }
    if (grad) buffer.fill(grad, {end, frames.end}, item(), 0);
  }

  const FrameSum<Real>* sums() const { return sums_; }

 private:
  struct Item {
    int64_t index;
    int64_t frames;
    int64_t labels;
    bool is_feasible;
  };

  const CtcInputs& inputs_;
  const CtcTargets& targets_;
  int64_t capacity_;
  Item* item_;
  int64_t* offsets_;
  int32_t* classes_;
  Flag* may_skip_;
  FrameSum<Real>* sums_;
};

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
        spans_(carver.take<LabelSpan>(problem.batch)),
        turnstiles_(carver.take<Turnstile>(shares_items_ ? problem.batch : 0, blocks_)),
        solver_bytes_(bytes_of<Solver>()),
        buffer_bytes_(bytes_of<FrameBuffer<Real>>()),
        solvers_(carver.take<std::byte>(solver_bytes_, lesser(problem.batch, workers_))),
        buffers_(carver.take<std::byte>(buffer_bytes_, workers_)) {}

  void run() const {
    LabelSpan span;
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
    threads_.run(static_cast<int>(lesser(workers_, tasks)), tasks, [&](int worker, TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) body(worker, task);
    });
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
  LabelSpan* spans_;
  Turnstile* turnstiles_;
  int64_t solver_bytes_;
  int64_t buffer_bytes_;
  std::byte* solvers_;
  std::byte* buffers_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
