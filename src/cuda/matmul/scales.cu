#include "backend/workspace.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/families.h"
#include "cuda/matmul/scales.h"
#include "cuda/parcels.h"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    convert_kernel(VectorView scales, int64_t count, float* converted) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) converted[index] = scales.real(index);
}

int64_t count_to_send(const MatmulProblem& problem) {
  return problem.scales.on_host || problem.scales.dtype != DType::kF32 ? count_scales(problem) : 0;
}

}  // namespace

size_t scales_size(const MatmulProblem& problem) {
  WorkspaceCarver carver;
  carver.take<float>(count_to_send(problem));
  return carver.size();
}

void send_scales(const Queue& queue, MatmulProblem& problem, std::byte* workspace) {
  const int64_t count = count_to_send(problem);
  if (count == 0) return;
  const VectorView scales = problem.scales;
  auto* converted = reinterpret_cast<float*>(workspace);
  if (scales.on_host) {
    send_values(queue, converted, count,
                [&](int64_t index) { return static_cast<float>(scales.real(index)); });
  } else {
    launch(queue, convert_kernel, {ceil_div(count, kThreads), kThreads}, scales, count, converted);
  }
  problem.scales = {workspace, DType::kF32, false, scales.stride == 0 ? 0 : 1};
}

}  // namespace seqkern::cuda::matmul
