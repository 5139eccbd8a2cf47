// The package's process-wide settings, and the contexts that follow from them. The GIL guards them.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "seqkern/context.h"
#include "seqkern/opencl.h"

namespace seqkern::python {

Context cpu_context();
Context cuda_context(int device, CudaStream stream);
Context opencl_context(OpenClQueue queue);

// Why "cuda" or "opencl" has no device, or nothing if it has one.
std::optional<std::string> why_missing(std::string_view backend);

// Where host arrays go under backend="opencl".
int chosen_opencl_device();

void bind_settings(nanobind::module_& module);

}  // namespace seqkern::python
