// Turns a job into a Kernel.
//
// A job is a class that is made from (problem, threads, carver). Its constructor divides the work and takes
// the memory that workers share, and touches none. Its run() does the work.
#pragma once

#include "backend/workspace.h"
#include "core/integers.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Job, class Problem>
Kernel<Problem> kernel_of(const char* name, const Problem& problem, const Threads& threads) {
  WorkspaceCarver sizes;
  const Job job(problem, threads, sizes);
  return {name, sizes.size(), [](const Backend& backend, const Problem& given, std::byte* workspace) {
            WorkspaceCarver carver(workspace);
            Job(given, threads_of(backend), carver).run();
          }};
}

// Runs a job's tasks. Each thread makes a Worker from (job, carver), which takes that thread's scratch
// memory, and calls its run(task) for the tasks it draws.
template <class Worker>
class Crew {
 public:
  // Takes fewer workers if their memory would pass `most_bytes`.
  template <class Job>
  void reserve(const Job& job, int workers, WorkspaceCarver& carver, int64_t most_bytes = INT64_MAX) {
    WorkspaceCarver sizes;
    const Worker worker(job, sizes);
    share_ = static_cast<int64_t>(sizes.size());
    workers_ = static_cast<int>(lesser(workers, greater(most_bytes / greater(share_, 1), 1)));
    memory_ = carver.take<std::byte>(share_, workers_);
  }

  int size() const { return workers_; }

  template <class Job>
  void run(const Job& job, const Threads& threads, int64_t tasks) const {
    start(job, threads, tasks, [](Worker& worker, int /*index*/, TaskQueue& queue) {
      worker.prepare();
      for (int64_t task = 0; queue.pop(task);) worker.run(task);
    });
  }

  // For a job that deals its tasks itself: calls body(worker, index, queue) once for each worker.
  template <class Job, class Body>
  void start(const Job& job, const Threads& threads, int64_t tasks, Body body) const {
    threads.run(workers_, tasks, [&](int index, TaskQueue& queue) {
      [[maybe_unused]] const typename Worker::Scope scope;
      WorkspaceCarver carver(memory_ + index * share_);
      Worker worker(job, carver);
      body(worker, index, queue);
    });
  }

 private:
  int workers_ = 0;
  int64_t share_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
