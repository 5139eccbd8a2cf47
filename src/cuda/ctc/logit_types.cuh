#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/ctc_problem.h"

namespace seqkern::cuda {

// Calls `choose` with a value of the logits' type.
template <class Choose>
auto for_logit_type(const CtcInputs& inputs, Choose choose) {
  if (inputs.logits.dtype == DType::kF32) return choose(float{});
  return inputs.logits.dtype == DType::kF16 ? choose(__half{}) : choose(__nv_bfloat16{});
}

}  // namespace seqkern::cuda
