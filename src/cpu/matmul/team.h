// A Crew whose workers each start on a range of tasks of their own, and then help with the others'.
// Neighbouring tasks share operands, and data that one call left in a core's cache is found there by the
// next.
//
// Cores differ in speed, by half where a hyperthread has a busy sibling. So long tasks come in slices, and
// a worker takes fewer of them at once as the work runs out: then all workers end together.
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
    shares_ = carver.take<Share>(crew_.size());
  }

  // Calls the workers' run(task).
  template <class Job>
  void run(const Job& job, const Threads& threads) const {
    deal(job, threads, 1, [](Worker& worker, Range taken) { worker.run(taken.begin); });
  }

  // Calls the workers' run(task, some of its slices).
  template <class Job>
  void run_in_slices(const Job& job, const Threads& threads, int64_t slices) const {
    deal(job, threads, slices, [slices](Worker& worker, Range taken) {
      const int64_t task = taken.begin / slices;
      worker.run(task, {taken.begin - task * slices, taken.end - task * slices});
    });
  }

 private:
  // With the sums of any splits, a workspace stays under 64 MiB.
  static constexpr int64_t kMostBytes = 52 << 20;

  // The slices of a range of tasks.
  struct alignas(kCacheLine) Share {
    int64_t next;
    int64_t end;

    int64_t left() const { return end - __atomic_load_n(&next, __ATOMIC_RELAXED); }

    // Takes up to `most` slices of one task.
    Range take(int64_t most, int64_t slices) {
      for (int64_t first = __atomic_load_n(&next, __ATOMIC_RELAXED); first < end;) {
        const int64_t last = lesser(first + most, round_down(first, slices) + slices);
        if (__atomic_compare_exchange_n(&next, &first, last, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          return {first, last};
      }
      return {};
    }
  };

  // Half of an even share of what is left, which a core of half the speed still finishes in time.
  int64_t slices_at_once(int64_t slices) const {
    if (slices == 1 || crew_.size() == 1) return slices;
    int64_t left = 0;
    for (int index = 0; index < crew_.size(); ++index) left += shares_[index].left();
    return greater(ceil_div(left, int64_t{2} * crew_.size()), 1);
  }

  template <class Job, class Body>
  void deal(const Job& job, const Threads& threads, int64_t slices, Body body) const {
    const int workers = crew_.size();
    const auto begin = [&](int index) {
      return (index * (tasks_ / workers) + lesser(index, tasks_ % workers)) * slices;
    };
    for (int index = 0; index < workers; ++index) shares_[index] = {begin(index), begin(index + 1)};
    crew_.start(job, threads, 0, [&](Worker& worker, int index, TaskQueue& /*unused*/) {
      for (int other = 0; other < workers; ++other) {
        for (Share& share = shares_[(index + other) % workers]; share.left() > 0;) {
          const Range taken = share.take(slices_at_once(slices), slices);
          if (!taken.empty()) body(worker, taken);
        }
      }
    });
  }

  Crew<Worker> crew_;
  int64_t tasks_ = 0;
  Share* shares_ = nullptr;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
