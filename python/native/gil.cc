#include "gil.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace seqkern::python {
namespace {

std::atomic<int> threads_in_drivers = 0;

}  // namespace

void Unlocked::release() {
  if (uses_driver_) ++threads_in_drivers;
  state_ = PyEval_SaveThread();
}

void Unlocked::acquire() {
  if (uses_driver_) --threads_in_drivers;
  call_back(PyEval_RestoreThread, state_);
}

void wait_for_drivers_at_exit() {
  pthread_atfork(nullptr, nullptr, [] { threads_in_drivers = 0; });
  // By then no thread can start another call.
  Py_AtExit([] {
    while (threads_in_drivers > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

}  // namespace seqkern::python
