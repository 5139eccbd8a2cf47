#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <mutex>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "core/checker.h"
#include "cpu/quota.h"

namespace seqkern {
namespace {

// GNU OpenMP's threads do not survive a fork, and a child that asks for them waits forever.
bool is_forked_child = false;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// Gives a worker the same arithmetic on any thread: round to nearest, and on x86 flush results below the
// normal range to zero. Peaked softmax rows are full of those, and each would cost a microcode assist.
class ArithmeticScope {
#ifdef __x86_64__
 public:
  ArithmeticScope() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~ArithmeticScope() { _mm_setcsr(saved_); }
  ArithmeticScope(const ArithmeticScope&) = delete;
  ArithmeticScope& operator=(const ArithmeticScope&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// OpenMP and PyTorch count the host's cores, and threads beyond a container's quota would get the whole
// process paused. Only OMP_NUM_THREADS is sure to be somebody's choice.
int default_threads() {
  static const std::optional<int> kQuota =
      std::getenv("OMP_NUM_THREADS") ? std::nullopt : cpu::quota_in_cores();
  const int threads = omp_get_max_threads();
  return std::min(threads, kQuota.value_or(threads));
}

}  // namespace

int effective_cpu_threads(const CpuOptions& options) {
  Checker{"Context::cpu"}.value(options.threads >= 0, "threads is ", options.threads, ", expected 0 or more");
  return options.threads > 0 ? options.threads : default_threads();
}

namespace cpu {
namespace {

constexpr int kMostThreads = 1024;

// OpenMP ends the process when it cannot start a team, as under a cap on memory or on processes. So before
// this thread's team grows, as many threads are started on trial. They are not std::threads, each of which
// would reserve a malloc arena.
bool can_have_team(int size) {
  thread_local int last_size = 1;
  if (size > last_size) {
    const auto pass = [](void* gate) -> void* {
      const std::lock_guard passing(*static_cast<std::mutex*>(gate));
      return nullptr;
    };
    std::array<pthread_t, kMostThreads> threads{};
    std::mutex gate;
    int started = 0;
    gate.lock();
    while (started < size - 1 && pthread_create(&threads[started], nullptr, pass, &gate) == 0) ++started;
    gate.unlock();
    for (int index = 0; index < started; ++index) pthread_join(threads[index], nullptr);
    if (started < size - 1) return false;
  }
  last_size = size;
  return true;
}

// Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out, and must restart them.
void run_on_team(int size, int workers, const auto& work) {
  if (!can_have_team(size)) return work(0);
#pragma omp parallel num_threads(size)
  if (omp_get_thread_num() < workers) work(omp_get_thread_num());
}

// Linux marks a process that has forked and not started another program since.
bool comes_from_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string text;
  std::getline(std::ifstream("/proc/self/stat"), text, '\0');
  // The flags are the seventh field after the name, which may hold anything.
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  for (int skipped = 0; skipped < 6; ++skipped) fields >> text;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// In a process that was forked before this library was loaded, the thread that forked may believe in a team
// that stayed with the parent. Any other thread starts a team of its own.
bool may_have_lost_team() {
  static const bool kWasForked = comes_from_fork();
  return kWasForked && gettid() == getpid() && !omp_in_parallel();
}

// A thread that leads the team in place of the one that forked, which alone calls it.
class Deputy {
 public:
  // Null if no thread can be started.
  static Deputy* find() {
    static Deputy* deputy = nullptr;  // Never destroyed, as its thread never ends.
    try {
      if (!deputy) deputy = new Deputy;
    } catch (const std::system_error&) {
      return nullptr;
    }
    return deputy;
  }

  void run(std::function<void()> job) {
    job_ = std::move(job);
    sem_post(&started_);
    wait_for(ended_);
  }

 private:
  static void wait_for(sem_t& semaphore) {
    while (sem_wait(&semaphore) != 0) continue;  // A signal has interrupted it.
  }

  Deputy() {
    sem_init(&started_, 0, 0);
    sem_init(&ended_, 0, 0);
    std::thread([this] {
      while (true) {
        wait_for(started_);
        job_();
        sem_post(&ended_);
      }
    }).detach();
  }

  std::function<void()> job_;
  sem_t started_{};
  sem_t ended_{};
};

}  // namespace

Threads::Threads(const CpuOptions& options)
    : count_(std::min(effective_cpu_threads(options), kMostThreads)), parallel_for_(options.parallel_for) {}

int Threads::workers_for(int64_t tasks, double operations) const {
  // About five microseconds of work, which is what waking a thread costs.
  constexpr double kOperationsPerWorker = 1 << 17;
  const double worthwhile = std::min(static_cast<double>(tasks), operations / kOperationsPerWorker);
  return static_cast<int>(std::clamp<double>(worthwhile, 1, count_));
}

void Threads::launch(int workers, void (*body)(void* closure, int worker), void* closure) const {
  auto work = [body, closure](int worker) {
    [[maybe_unused]] const ArithmeticScope arithmetic;
    body(closure, worker);
  };
  const bool wants_team = workers > 1 && !is_forked_child;
  if (workers > 1 && parallel_for_) {
    parallel_for_(
        workers, [](void* self, int worker) { (*static_cast<decltype(work)*>(self))(worker); }, &work);
  } else if (wants_team && !may_have_lost_team()) {
    run_on_team(count_, workers, work);
  } else if (Deputy* deputy = wants_team ? Deputy::find() : nullptr) {
    deputy->run([&] { run_on_team(count_, workers, work); });
  } else {
    work(0);
  }
}

void Turnstile::wait(int64_t ticket) const {
  // The task ahead is mostly microseconds from done, unless it has lost its core, perhaps to this thread.
  constexpr int kSpinsBeforeYield = 1 << 12;
  for (int64_t spins = 0; __atomic_load_n(&serving_, __ATOMIC_ACQUIRE) != ticket; ++spins) {
    if (spins >= kSpinsBeforeYield) std::this_thread::yield();
  }
}

}  // namespace cpu
}  // namespace seqkern
