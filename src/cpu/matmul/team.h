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
    WorkspaceCarver sizes;
    const Worker worker(job, sizes);
    share_ = static_cast<int64_t>(sizes.size());
    workers_ = static_cast<int>(lesser(lesser(workers, tasks), kMostBytes / share_));
    tasks_ = tasks;
    ranges_ = carver.take<TaskRange>(workers_);
    memory_ = carver.take<std::byte>(share_, workers_);
  }

  template <class Job>
  void run(const Job& job, const Threads& threads) const {
    const auto begin = [&](int index) {
      return index * (tasks_ / workers_) + lesser(index, tasks_ % workers_);
    };
    for (int index = 0; index < workers_; ++index) ranges_[index] = {begin(index), begin(index + 1)};
    threads.run(workers_, 0, [&](int index, TaskQueue& /*unused*/) {
      [[maybe_unused]] const typename Worker::Scope scope;
      WorkspaceCarver carver(memory_ + index * share_);
      Worker worker(job, carver);
      for (int other = 0; other < workers_; ++other) {
        for (int64_t task = 0; ranges_[(index + other) % workers_].pop(task);) worker.run(task);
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

  int workers_ = 0;
  int64_t tasks_ = 0;
  int64_t share_ = 0;
  TaskRange* ranges_ = nullptr;
  std::byte* memory_ = nullptr;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
