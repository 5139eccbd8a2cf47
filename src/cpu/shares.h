// Gives each worker a stretch of the tasks, and when that is done what the others have left of theirs.
//
// A thread then works on the same rows in every call, and on those that other libraries' parallel loops give
// it, so it finds them in its own cache. Its tasks also follow one another in memory.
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

  void deal(int64_t tasks) const {
    for (int worker = 0; worker < workers_; ++worker)
      shares_[worker] = {tasks * worker / workers_, tasks * (worker + 1) / workers_};
  }

  // Calls body(task) for the tasks that this worker draws.
  template <class Body>
  void draw(int worker, Body body) const {
    for (int offset = 0; offset < workers_; ++offset) {
      Share& share = shares_[(worker + offset) % workers_];
      // Looking first spares the cache line of a share that is used up.
      while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
        const int64_t task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (task < share.end) body(task);
      }
    }
  }

 private:
  struct Share {
    int64_t next;
    int64_t end;
    std::byte padding[112] = {};  // Processors fetch cache lines in pairs.
  };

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
