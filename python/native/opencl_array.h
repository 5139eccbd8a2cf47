// The pyopencl arrays of one call, which runs on the queue of the first.
#pragma once

#include <vector>

#include "array.h"
#include "seqkern/opencl.h"

namespace seqkern::python {

// A NumPy copy of a pyopencl array.
nb::object pyopencl_to_host(const Named& array);

class OpenClArrays {
 public:
  explicit OpenClArrays(const Named& first);

  OpenClQueue queue() const { return queue_; }
  Device device() const { return device_; }

  // Whether some array's own queue is another one, which knows nothing of our work, or its memory is the
  // host's, which pyopencl frees with the array whatever is still queued.
  bool must_wait() const { return must_wait_; }

  // The tensor's address is valid for as long as this object lives.
  ArrayView view(const Named& array);

  void add_output(nb::handle array) { outputs_.append(array); }

  // After the work is queued: lets pyopencl order other queues behind it.
  void mark_outputs() const;

 private:
  nb::object queue_object_;
  OpenClQueue queue_;
  Device device_;
  bool must_wait_ = false;
  std::vector<OpenClBuffer> buffers_;
  nb::list outputs_;
};

}  // namespace seqkern::python
