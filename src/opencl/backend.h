// What the rest of the library asks of OpenCL. In a build without it, absent.cc stands in at link time.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "seqkern/opencl.h"

namespace seqkern::opencl {

std::shared_ptr<const Backend> make_backend(OpenClQueue queue, const OpenClOptions& options);

}  // namespace seqkern::opencl
