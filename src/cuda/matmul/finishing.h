// The elementwise kernels around a product.
#pragma once

#include <cstddef>

#include "backend/matmul_problem.h"
#include "cuda/device.h"

namespace seqkern::cuda::matmul {

// Holds the bias and the zero points, where they are on the host.
size_t finishing_workspace(const MatmulProblem& product);

// Its scales are f32 on the device.
void launch_finishing(const Queue& queue, const MatmulPartsProblem& given, std::byte* workspace);

void launch_flip(const Queue& queue, const MatmulFlipProblem& problem, std::byte* workspace);

}  // namespace seqkern::cuda::matmul
