// Kernels read scales as f32 on the device.
#pragma once

#include <cstddef>

#include "backend/matmul_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda::matmul {

size_t scales_size(const MatmulProblem& problem);

// Puts them in the first scales_size bytes of the workspace, unless they are in that form already.
void send_scales(const Queue& queue, MatmulProblem& problem, std::byte* workspace);

// Sets `unit` to the power of two that brings the largest finite scale to between 1/2 and 1.
void find_unit_of_scales(const Queue& queue, const MatmulProblem& problem, float* unit);

}  // namespace seqkern::cuda::matmul
