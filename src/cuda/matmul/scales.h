// Kernels read scales as f32 on the device.
#pragma once

#include <cstddef>

#include "backend/matmul_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda::matmul {

size_t scales_size(const MatmulProblem& problem);

// Puts them in the first scales_size bytes of the workspace, unless they are in that form already.
void send_scales(const Queue& queue, MatmulProblem& problem, std::byte* workspace);

}  // namespace seqkern::cuda::matmul
