// Gives each worker a stretch of the tasks, and when that is done what the others have left of theirs.
//
// A thread then works on the same rows in every call, and on those that other libraries' parallel loops give
// it, so it finds them in its own cache. Its tasks also follow one another in memory.
//
// Cores differ in speed, by half where a hyperthread has a busy sibling. So long tasks may come in slices,
// and a worker takes fewer of them at once as the work runs out: then all workers end together.
#pragma once

#include "backend/workspace.h"
#include "cpu/job.h"

namespace seqkern::cpu::SEQKERN_ISA {

class TaskShares {
 public:
  void reserve(int workers, WorkspaceCarver& carver) {
    workers_ = workers;
    shares_ = carver.take<Share>(workers);
  }

  void deal(int64_t tasks, int64_t slices = 1) const {
    const auto begin = [&](int worker) {
      return (worker * (tasks / workers_) + lesser(worker, tasks % workers_)) * slices;
    };
    for (int worker = 0; worker < workers_; ++worker) shares_[worker] = {begin(worker), begin(worker + 1)};
  }

  // Calls body(task) for the tasks that this worker draws.
  template <class Body>
  void draw(int worker, Body body) const {
    for (int offset = 0; offset < workers_; ++offset) {
      Share& share = shares_[(worker + offset) % workers_];
      // Looking first spares the cache line of a share that is used up.
      while (share.left() > 0) {
        const int64_t task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (task < share.end) body(task);
      }
    }
  }

  // Calls body(task, some of its slices) for what this worker draws. `slices` is as it was dealt.
  template <class Body>
  void draw_slices(int worker, int64_t slices, Body body) const {
    for (int offset = 0; offset < workers_; ++offset) {
      for (Share& share = shares_[(worker + offset) % workers_]; share.left() > 0;) {
        const Range taken = share.take(slices_at_once(slices), slices);
        const int64_t task = taken.begin / slices;
        if (!taken.empty()) body(task, Range{taken.begin - task * slices, taken.end - task * slices});
      }
    }
  }

 private:
  struct Share {
    int64_t next;
    int64_t end;
    std::byte padding[112] = {};  // Processors fetch cache lines in pairs.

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
    if (slices == 1 || workers_ == 1) return slices;
    int64_t left = 0;
    for (int worker = 0; worker < workers_; ++worker) left += shares_[worker].left();
    return greater(ceil_div(left, int64_t{2} * workers_), 1);
  }

  int workers_ = 0;
  Share* shares_ = nullptr;
};

// A Crew whose workers draw their tasks in this way. No task may wait for another.
template <class Worker>
class StretchCrew {
 public:
  template <class Job>
  void reserve(const Job& job, int workers, WorkspaceCarver& carver) {
    crew_.reserve(job, workers, carver);
    shares_.reserve(workers, carver);
  }

  int size() const { return crew_.size(); }

  template <class Job>
  void run(const Job& job, const Threads& threads, Range tasks) const {
    if (tasks.empty()) return;
    shares_.deal(tasks.size());
    crew_.start(job, threads, 0, [&](Worker& worker, int index, TaskQueue& /*queue*/) {
      worker.prepare();
      shares_.draw(index, [&](int64_t task) { worker.run(tasks.begin + task); });
    });
  }

 private:
  Crew<Worker> crew_;
  TaskShares shares_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
