// Keeps exceptions on the C++ side.
#pragma once

#include "core/checker.h"
#include "seqkern/context.h"
#include "seqkern/seqkern_c.h"

struct seqkern_context {
  seqkern::Context context;
};

namespace seqkern::c_api {

// Keeps the message of the exception that is being handled.
seqkern_status status_of_exception() noexcept;

template <class Work>
seqkern_status guarded(const Work& work) noexcept {
  try {
    work();
    return SEQKERN_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T& required(const Checker& check, const char* name, T* pointer) {
  if (!pointer) check.fail<ValueError>(name, " is null, expected an address");
  return *pointer;
}

// After a failure the handle is null.
template <class Handle, class Make>
seqkern_status create_handle(const Checker& check, const char* name, Handle** handle, const Make& make) {
  return guarded([&] {
    required(check, name, handle) = nullptr;
    *handle = new Handle(make());
  });
}

}  // namespace seqkern::c_api
