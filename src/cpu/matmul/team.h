// The workers of a product. They draw their tasks in stretches, as neighbouring tasks share operands.
#pragma once

#include "cpu/shares.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Worker>
class Team {
 public:
  template <class Job>
  void reserve(const Job& job, int workers, int64_t tasks, WorkspaceCarver& carver) {
    crew_.reserve(job, static_cast<int>(lesser(workers, tasks)), carver, kMostBytes);
    shares_.reserve(crew_.size(), carver);
    tasks_ = tasks;
  }

  // Calls the workers' run(task).
  template <class Job>
  void run(const Job& job, const Threads& threads) const {
    shares_.deal(tasks_);
    crew_.start(job, threads, 0, [&](Worker& worker, int index, TaskQueue& /*queue*/) {
      shares_.draw(index, [&](int64_t task) { worker.run(task); });
    });
  }

  // Calls the workers' run(task, some of its slices).
  template <class Job>
  void run_in_slices(const Job& job, const Threads& threads, int64_t slices) const {
    shares_.deal(tasks_, slices);
    crew_.start(job, threads, 0, [&](Worker& worker, int index, TaskQueue& /*queue*/) {
      shares_.draw_slices(index, slices, [&](int64_t task, Range taken) { worker.run(task, taken); });
    });
  }

 private:
  // With the sums of any splits, a workspace stays under 64 MiB.
  static constexpr int64_t kMostBytes = 52 << 20;

  Crew<Worker> crew_;
  TaskShares shares_;
  int64_t tasks_ = 0;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
