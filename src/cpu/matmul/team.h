// A Crew whose workers each start on a range of tasks of their own, and then help with the others'.
// Neighbouring tasks share operands, and data that one call left in a core's cache is found there by the
// next.
#pragma once

#include "cpu/gemm/matrix.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Worker>
class Team {
 public:
  template <class Job>
  void reserve(const Job& job, int workers, int64_t tasks, WorkspaceCarver& carver) {
    crew_.reserve(job, static_cast<int>(lesser(workers, tasks)), carver, kMostBytes);
    tasks_ = tasks;
    ranges_ = carver.take<TaskRange>(crew_.size());
  }

  template <class Job>
  void run(const Job& job, const Threads& threads) const {
    const int workers = crew_.size();
    const auto begin = [&](int index) {
      return index * (tasks_ / workers) + lesser(index, tasks_ % workers);
    };
    for (int index = 0; index < workers; ++index) ranges_[index] = {begin(index), begin(index + 1)};
    crew_.start(job, threads, 0, [&](Worker& worker, int index, TaskQueue& /*unused*/) {
      for (int other = 0; other < workers; ++other) {
        for (int64_t task = 0; ranges_[(index + other) % workers].pop(task);) worker.run(task);
      }
    });
  }

 private:
  // With the sums of any splits, a workspace stays under 64 MiB.
  static constexpr int64_t kMostBytes = 52 << 20;

  struct alignas(kCacheLine) TaskRange {
    int64_t next;
    int64_t end;

    // Reading first leaves the line of a finished range shared among the cores.
    bool pop(int64_t& task) {
      if (__atomic_load_n(&next, __ATOMIC_RELAXED) >= end) return false;
      task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
      return task < end;
    }
  };

  Crew<Worker> crew_;
  int64_t tasks_ = 0;
  TaskRange* ranges_ = nullptr;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
