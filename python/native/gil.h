// The GIL and the interpreter's exit.
//
// Python ends a daemon thread that asks for the GIL during exit by unwinding its stack, which would release
// objects without the GIL and then abort the process. Such a thread is put to sleep instead, as Python itself
// does from 3.14 on.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace seqkern::python {

namespace nb = nanobind;

// Calls anything that may give up the GIL, as any Python function may. The caller keeps the arguments.
template <class Function, class... Arguments>
auto call_back(const Function& function, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (abi::__forced_unwind&) {
    while (true) pause();
  }
}

// Gives up the GIL for as long as it lives.
class Unlocked {
 public:
  // The exit waits for a thread that is inside a driver, which would otherwise be torn down under it.
  explicit Unlocked(bool uses_driver) : uses_driver_(uses_driver) { release(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { acquire(); }

  // Does this work with the GIL.
  template <class Work>
  auto locked(const Work& work) {
    struct Locked {
      Unlocked& outer;
      ~Locked() { outer.release(); }
    };
    acquire();
    const Locked scope{*this};
    return work();
  }

 private:
  void release();
  void acquire();

  bool uses_driver_;
  PyThreadState* state_ = nullptr;
};

// Once, when the module is loaded.
void wait_for_drivers_at_exit();

}  // namespace seqkern::python
