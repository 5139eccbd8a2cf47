#include "backend/matmul_finishing.h"
#include "backend/workspace.h"
#include "cuda/lanes.cuh"
#include "cuda/matmul/finishing.h"
#include "cuda/matmul/product.cuh"
#include "cuda/parcels.h"

namespace seqkern::cuda::matmul {
namespace {

constexpr int kThreads = 256;

struct Parts : PartsWork {
  MatmulLoops loops;
  Results out;
};

// The sums lie in the order of the loops' results. Those of an elaborate problem have no axes folded.
template <class Sum, class Total, bool kIsElaborate>
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const __grid_constant__ MatmulPartsProblem problem,
                     const __grid_constant__ Parts parts) {
  const MatmulLoops& loops = parts.loops;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int lanes = parts.lanes;
  const int count = parts.parts;
  const int lane = thread % lanes;
  const int64_t index = thread / lanes;
  const bool exists = index < parts.results;
  int64_t item = index;
  const int64_t column = take_place(item, parts.columns);
  const int64_t row = take_place(item, parts.rows);
  Total sum = 0;
#pragma unroll 8
  for (int part = exists ? lane : count; part < count; part += lanes) {
    sum += kIsElaborate ? sum_in_part<Sum>(problem, part * loops.batches.count + item, row, column)
                        : static_cast<const Sum*>(problem.sums)[part * parts.results + index];
  }
  sum = sum_over_lanes(sum, lanes);
  if (!exists || lane != 0) return;
  auto* totals = static_cast<Total*>(problem.totals);
  if (!parts.is_first) sum += totals[index];
  if (!parts.is_last) {
    totals[index] = sum;
    return;
  }
  const LoopOffsets at = offsets_in(loops, loops.columns, column) + offsets_in(loops, loops.rows, row) +
                         offsets_in(loops, loops.batches, item);
  if constexpr (kIsElaborate) {
    store_total(problem, at.out, problem.product.scaled_axis == ScaledAxis::kM ? row : column, sum);
  } else {
    store_sum(parts.out, at, sum);
  }
}

template <bool kIsElaborate>
void launch_addition(const Queue& queue, const MatmulPartsProblem& problem, const MatmulLoops& loops) {
  const Parts parts{{loops, problem, kWarpSize}, loops, results_of(problem.product)};
  launch(queue,
         problem.sum_dtype == DType::kF32 ? add_parts_kernel<float, double, kIsElaborate>
                                          : add_parts_kernel<int32_t, int64_t, kIsElaborate>,
         {ceil_div(parts.results * parts.lanes, kThreads), kThreads}, problem, parts);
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
  const MatmulLoops loops(problem.product, SharedAxes::kBatched);
  (problem.is_elaborate() ? launch_addition<true> : launch_addition<false>)(queue, problem, loops);
}

void add_parts(const Queue& queue, const MatmulProblem& problem, const MatmulLoops& loops,
               const DepthSplit& split, const std::byte* workspace) {
  if (split.parts > 1) launch_addition<false>(queue, split.addition(problem, workspace), loops);
}

void launch_flip(const Queue& queue, const MatmulFlipProblem& problem, std::byte* /*workspace*/) {
  const int64_t count = count_results(problem.copy);
  launch(queue, flip_kernel, {ceil_div(count, kThreads), kThreads}, problem, static_cast<uint32_t>(count));
}

}  // namespace seqkern::cuda::matmul
