#include "backend/matmul_finishing.h"
#include "backend/workspace.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/finishing.h"
#include "cuda/parcels.h"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 256;

template <class Sum, class Total>
__global__ void __launch_bounds__(kThreads)
    finishing_kernel(const __grid_constant__ MatmulPartsProblem problem, uint32_t count) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) finish_result<Sum, Total>(problem, index);
}

__global__ void __launch_bounds__(kThreads)
    flip_kernel(const __grid_constant__ MatmulFlipProblem problem, uint32_t count) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) flip_bytes(problem, index, 1);
}

// Makes `vector` a view of values on the device, which are f32 or int32 if they had to be sent.
template <class T>
void send(const Queue& queue, VectorView& vector, int64_t count, WorkspaceCarver& carver) {
  if (!vector || !vector.on_host) return;
  constexpr bool kIsReal = std::is_floating_point_v<T>;
  T* const room = carver.take<T>(count);
  send_values(queue, room, count, [&](int64_t index) {
    return kIsReal ? static_cast<T>(vector.real(index)) : static_cast<T>(vector.integer(index));
  });
  vector = {room, kIsReal ? DType::kF32 : DType::kI32, false, vector.stride == 0 ? 0 : 1};
}

}  // namespace

size_t finishing_workspace(const MatmulProblem& product) {
  WorkspaceCarver carver;
  carver.take<float>(count_biases(product));
  carver.take<int32_t>(count_zero_points(product));
  return carver.size();
}

void launch_finishing(const Queue& queue, const MatmulPartsProblem& given, std::byte* workspace) {
  MatmulPartsProblem problem = given;
  WorkspaceCarver carver(workspace);
  send<float>(queue, problem.product.bias, count_biases(given.product), carver);
  send<int32_t>(queue, problem.product.zero_points.of_columns, count_zero_points(given.product), carver);
  const int64_t count = count_results(problem.product);
  launch(
      queue,
      problem.sum_dtype == DType::kF32 ? finishing_kernel<float, double> : finishing_kernel<int32_t, int64_t>,
      {ceil_div(count, kThreads), kThreads}, problem, static_cast<uint32_t>(count));
}

void launch_flip(const Queue& queue, const MatmulFlipProblem& problem, std::byte* /*workspace*/) {
  const int64_t count = count_results(problem.copy);
  launch(queue, flip_kernel, {ceil_div(count, kThreads), kThreads}, problem, static_cast<uint32_t>(count));
}

}  // namespace seqkern::cuda::matmul
