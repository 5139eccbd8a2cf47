#pragma once

#include "core/checker.h"

namespace seqkern::gpu {

// Only softmax has kernels for it. `expected` lists the operator's other types.
inline void reject_f64(const char* operator_name, const char* backend_name, DType dtype,
                       const char* expected = "float32, float16 or bfloat16") {
  if (dtype != DType::kF64) return;
  Checker{operator_name}.fail<BackendError>("the ", backend_name, " back end lacks ", dtype, ", expected ",
                                            expected);
}

}  // namespace seqkern::gpu
