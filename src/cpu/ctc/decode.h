// ctc_greedy_decode.
#pragma once

#include "cpu/ctc/frame_buffer.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
class GreedyDecode {
  static constexpr int64_t kTaskFrames = 64;

 public:
  GreedyDecode(const CtcDecodeProblem& problem, const Threads& threads, WorkspaceCarver& carver)
      : problem_(problem), threads_(threads), tasks_(problem.batch * ceil_div(problem.frames, kTaskFrames)) {
    const double frames = static_cast<double>(problem.batch * problem.frames);
    crew_.reserve(problem,
                  threads.workers_for(tasks_, frames * static_cast<double>(4 * problem.classes + 400)),
                  carver);
  }

  void run() const {
    crew_.run(problem_, threads_, tasks_);
    for (int64_t item = 0; item < problem_.batch; ++item) emit_labels(item);
  }

 private:
  // Writes each frame's class where the labels will be.
  class Worker {
   public:
    struct Scope {};

    Worker(const CtcDecodeProblem& problem, WorkspaceCarver& carver)
        : problem_(problem), buffer_(problem, carver) {}

    void prepare() const {}

    void run(int64_t task) const {
      const int64_t item = task % problem_.batch;
      const int64_t first = task / problem_.batch * kTaskFrames;
      const int64_t end = lesser(first + kTaskFrames, problem_.frames_of(item));
      for (int64_t frame = first; frame < end; ++frame) {
        problem_.labels.at(item, frame) = static_cast<int32_t>(buffer_.likeliest(frame, item));
      }
    }

   private:
    const CtcDecodeProblem& problem_;
    FrameBuffer<Real> buffer_;
  };

  void emit_labels(int64_t item) const {
    const int64_t frames = problem_.frames_of(item);
    int32_t count = 0;
    int32_t last = -1;
    for (int64_t frame = 0; frame < frames; ++frame) {
      const int32_t found = problem_.labels.at(item, frame);
      problem_.labels.at(item, count) = found;
      count += found != problem_.blank && (found != last || !problem_.merge_repeated);
      last = found;
    }
    for (int64_t frame = count; frame < problem_.frames; ++frame) problem_.labels.at(item, frame) = -1;
    problem_.lengths.data[item * problem_.lengths.stride] = count;
  }

  const CtcDecodeProblem& problem_;
  const Threads& threads_;
  int64_t tasks_;
  Crew<Worker> crew_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
