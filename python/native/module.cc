// seqkern._native. Its functions take arguments by position; the package gives them names and defaults.
#include <nanobind/nanobind.h>

#include <exception>

#include "call.h"
#include "operators.h"
#include "seqkern/error.h"
#include "seqkern/seqkern_c.h"
#include "settings.h"

namespace {

// nanobind itself makes a RuntimeError of a BackendError, and a MemoryError of std::bad_alloc.
void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const seqkern::ValueError& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());  // It may quote a file that is not UTF-8.
  } catch (const seqkern::TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

// The loader allocates a library's thread-local data at its first use, and ends the process if it cannot. For
// the C++ runtime that would be the throw of std::bad_alloc.
void allocate_thread_local_data() {
  thread_local volatile int exceptions = 0;
  exceptions = exceptions + std::uncaught_exceptions();
  seqkern_last_error();  // In the portable wheel, the kernels are in a library of their own.
}

}  // namespace

NB_MODULE(_native, module) {
  // The cached array types outlive the interpreter on purpose.
  nanobind::set_leak_warnings(false);
  allocate_thread_local_data();
  nanobind::register_exception_translator(translate);
  const nanobind::exception<seqkern::python::NeedsPyTorch> needs_pytorch(module, "NeedsPyTorchError",
                                                                         PyExc_TypeError);
  seqkern::python::wait_for_drivers_at_exit();
  module.attr("version") = SEQKERN_VERSION;
  seqkern::python::bind_settings(module);
  seqkern::python::bind_ways(module);
  seqkern::python::bind_attention(module);
  seqkern::python::bind_beam_search(module);
  seqkern::python::bind_ctc(module);
  seqkern::python::bind_linear_cross_entropy(module);
  seqkern::python::bind_longformer(module);
  seqkern::python::bind_softmax(module);
  seqkern::python::bind_matmul(module);
}
