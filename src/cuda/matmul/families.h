// The families of matmul kernels. Each takes a problem that select.cc has prepared: its rows of out are in
// order, and when it is launched its scales are f32 on the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cuda/device.h"
#include "gpu/matmul/plans.h"

namespace seqkern::cuda::matmul {

using namespace gpu::matmul;

// A thread or a few for each result, with no shared memory. Takes everything.
size_t direct_workspace(const MatmulProblem& problem, const DeviceInfo& device);
void launch_direct(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);

// A warp for each 16 x 16 results, for f16 and bf16.
bool suits_tiny(const MatmulProblem& problem);
size_t tiny_workspace(const MatmulProblem& problem, const DeviceInfo& device);
void launch_tiny(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);

// Tiles in shared memory, on Ampere's instructions. Takes everything but scales by k.
size_t tiled_workspace(const MatmulProblem& problem, const DeviceInfo& device);
void launch_tiled(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);

// TMA and wgmma, for operands of 8 and 16 bits that it can read.
bool suits_hopper(const MatmulProblem& problem);
bool hopper_reads_x(const MatmulProblem& problem);
bool hopper_keeps_out(const MatmulProblem& problem, const DeviceInfo& device);
size_t hopper_workspace(const MatmulProblem& problem, const DeviceInfo& device);
void launch_hopper(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);

// Empty if cuBLASLt is not installed, or cannot express the problem.
std::optional<size_t> cublas_workspace(const MatmulProblem& problem, const DeviceInfo& device);
void launch_cublas(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);

}  // namespace seqkern::cuda::matmul
