// How CPU kernels share work. No result depends on which thread does what.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "seqkern/context.h"

namespace seqkern::cpu {

// Hands out task numbers in rising order. So a task may wait for an earlier one, which is under way.
class TaskQueue {
 public:
  SEQKERN_HOST_INLINE explicit TaskQueue(int64_t count) : count_(count) {}

  SEQKERN_HOST_INLINE bool pop(int64_t& task) {
    task = __atomic_fetch_add(&next_, 1, __ATOMIC_RELAXED);
    return task < count_;
  }

 private:
  alignas(64) int64_t next_ = 0;
  int64_t count_;
};

class Threads {
 public:
  explicit Threads(const CpuOptions& options);

  // How many workers `tasks` tasks are worth, given all their multiplications or other vector operands.
  int workers_for(int64_t tasks, double operations) const;

  // Calls body(worker, queue) for each worker below `workers`. They need not run at the same time.
  template <class Body>
  SEQKERN_HOST_INLINE void run(int workers, int64_t tasks, Body body) const {
    TaskQueue queue(tasks);
    auto work = [&](int worker) { body(worker, queue); };
    launch(
        workers, [](void* closure, int worker) { (*static_cast<decltype(work)*>(closure))(worker); }, &work);
  }

  // Calls body(worker, task) for each task.
  template <class Body>
  SEQKERN_HOST_INLINE void for_each(int workers, int64_t tasks, Body body) const {
    run(workers, tasks, [&](int worker, TaskQueue& queue) {
      for (int64_t task = 0; queue.pop(task);) body(worker, task);
    });
  }

 private:
  void launch(int workers, void (*body)(void* closure, int worker), void* closure) const;

  int count_;
  ParallelFor parallel_for_;
};

// Lets tasks use something one after another, in the order of their tickets. Starts as zero bytes.
class Turnstile {
 public:
  SEQKERN_HOST_INLINE void enter(int64_t ticket) const {
    if (__atomic_load_n(&serving_, __ATOMIC_ACQUIRE) != ticket) wait(ticket);
  }
  SEQKERN_HOST_INLINE void leave(int64_t ticket) {
    __atomic_store_n(&serving_, ticket + 1, __ATOMIC_RELEASE);
  }

 private:
  void wait(int64_t ticket) const;

  int64_t serving_;
};

}  // namespace seqkern::cpu
