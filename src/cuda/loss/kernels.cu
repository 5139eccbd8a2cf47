// The linear cross-entropy's kernels. A row waits for its totals in shared memory, on Hopper in that of a
// cluster of blocks. One that does not fit is read twice.
#include <cooperative_groups.h>

#include <cfloat>

#include "cuda/candidate.h"
#include "cuda/element.cuh"
#include "cuda/launch_following.cuh"
#include "cuda/loss/block.cuh"
#include "cuda/loss/select.h"
#include "cuda/parcels.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/softmax/vectors.cuh"
#include "gpu/reject_f64.h"

namespace seqkern::cuda {
namespace {

using namespace loss;

constexpr int64_t kMostClasses = 1 << 30;  // So that an int counts them.
constexpr int kMostBlocks = 8;             // That every Hopper device can schedule as a cluster.
// Three blocks fit on a multiprocessor of Hopper, so that some load while others compute.
constexpr int64_t kGoodSpan = (72 << 10) / sizeof(float);

__global__ void __launch_bounds__(kThreads) weigh_kernel(const __grid_constant__ LossWeightsProblem problem) {
  ptx::follow_previous_kernel();
  weigh_rows<float>(problem, Block{threadIdx.x});
}

// A block's share of a row's logits, after the bias, the scale and the cap. Columns count from its first.
struct Logits : LogitRule {
  const float* products;
  const float* bias;
  int count;
  int label;  // Perhaps outside.

  __device__ Run<float> run_at(int first) const {
    Run<float> run = *reinterpret_cast<const Run<float>*>(products + first);
    const Run<float> added = bias ? *reinterpret_cast<const Run<float>*>(bias + first) : Run<float>{};
#pragma unroll
    for (int index = 0; index < kRun; ++index)
      run.values[index] = scaled(run.values[index] + added.values[index]);
    if (cap > 0) {
      for (float& logit : run.values) logit = capped(logit);
    }
    return run;
  }
};

__device__ __forceinline__ LogitTotals<float> add_up(const Logits& logits) {
  // A finite top keeps runs of -inf from giving NaN.
  LogitTotals<float> own{-FLT_MAX, 0, 0};
  for (int first = threadIdx.x * kRun; first < logits.count; first += kThreads * kRun) {
    const Run<float> run = logits.run_at(first);
    const auto add = [&](int count, int labelled) {
      float top = own.top;
#pragma unroll
      for (int index = 0; index < kRun; ++index) top = index < count ? fmaxf(top, run.values[index]) : top;
      float rest = 0;
      float sum = 0;
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        rest += index < count && index != labelled ? power(run.values[index], top) : 0;
        sum += index < count ? run.values[index] : 0;
      }
      own = {top, own.rest * power(own.top, top) + rest, own.sum + sum};
    };
    if (first + kRun <= logits.count && (logits.label & -kRun) != first) {
      add(kRun, -1);
    } else {
      add(logits.count - first, logits.label - first);
    }
  }
  const float top = Block::max(own.top);
  return {top, Block::sum(own.rest * power(own.top, top)), Block::sum(own.sum)};
}

// All blocks have read their logits when this returns. None may end before it has called leave_cluster.
__device__ __forceinline__ LogitTotals<float> merged_over_cluster(LogitTotals<float> totals, int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks == 1) return totals;
  const cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();
  LogitTotals<float>& posted = shared_exchange().of_block;
  if (threadIdx.x == 0) posted = totals;
  cluster.sync();
  const int block = threadIdx.x % kMostBlocks;
  const LogitTotals<float> other =
      block < blocks ? *cluster.map_shared_rank(&posted, block) : LogitTotals<float>{-FLT_MAX, 0, 0};
  const float top = maximum_over_lanes(other.top, kMostBlocks);
  totals = {top, sum_over_lanes(other.rest * power(other.top, top), kMostBlocks),
            sum_over_lanes(other.sum, kMostBlocks)};
  cluster.barrier_arrive();
#endif
  return totals;
}

__device__ __forceinline__ void leave_cluster([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) cooperative_groups::this_cluster().barrier_wait();
#endif
}

template <class Stored, bool kIsStaged>
__device__ __forceinline__ void write_gradients(const Logits& logits, float top,
                                                const RowResult<float>& result, Run<Stored>* gradients) {
  for (int start = 0; start < logits.count; start += kThreads * kRun) {
    const int first = start + threadIdx.x * kRun;
    const Run<float> run = first < logits.count ? logits.run_at(first) : Run<float>{};
    // Narrower gradients overwrite logits of other threads, though none beyond this step's.
    if constexpr (!kIsStaged && sizeof(Stored) < sizeof(float)) __syncthreads();
    Run<Stored> rounded;
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      const float logit = run.values[index];
      const float tanh = logits.cap > 0 ? logit * logits.inverse_cap : 0;
      const float gradient = (result.factor * power(logit, top) + result.offset) * (1 - tanh * tanh);
      rounded.values[index] = Stored(index == logits.label - first ? result.at_label : gradient);
    }
    if (first < logits.count) gradients[first / kRun] = rounded;
  }
}

// Each of a row's `blocks` takes `span` classes, which are whole runs.
template <class Stored, bool kIsStaged>
__global__ void __launch_bounds__(kThreads, 4)
    rows_kernel(const __grid_constant__ LossRowsProblem problem, int blocks, int span) {
  const int64_t row = blockIdx.x / blocks;
  const int begin = blockIdx.x % blocks * span;
  const int count = min(span, static_cast<int>(problem.classes) - begin);
  const auto label = static_cast<int>(problem.table[row].label);
  float* products = static_cast<float*>(problem.logits) + row * problem.pitch;
  auto* gradients = reinterpret_cast<Run<Stored>*>(products) + begin / kRun;
  float& loss = static_cast<float*>(problem.losses)[row];
  const bool is_first_thread = begin == 0 && threadIdx.x == 0;
  if (label == LossRow::kIgnored) {
    if (is_first_thread) loss = 0;
    for (int run = threadIdx.x; problem.wants_gradients && run * kRun < count; run += kThreads)
      gradients[run] = Run<Stored>{};
    return;
  }
  auto* staged = reinterpret_cast<float*>(&shared_exchange() + 1);
  if constexpr (kIsStaged) {
    constexpr int kCopied = 16 / sizeof(float);
    for (int first = threadIdx.x * kCopied; first < count; first += kThreads * kCopied)
      ptx::copy_async<16>(staged + first, products + begin + first, true);
    ptx::commit_copies();
  }
  const auto* bias = static_cast<const float*>(problem.bias);
  const Logits logits{LogitRule(problem), kIsStaged ? staged : products, bias ? bias + begin : nullptr, count,
                      label - begin};
  const float uncapped = label >= 0 ? logits.scaled(products[label] + (bias ? bias[label] : 0)) : NAN;
  const float weight = static_cast<const float*>(problem.weights)[row];
  if constexpr (kIsStaged) {
    ptx::wait_for_copies();
    __syncthreads();
  }
  LogitTotals<float> totals = merged_over_cluster(add_up(logits), blocks);
  totals.uncapped = uncapped;
  totals.at_label = logits.cap > 0 ? logits.capped(uncapped) : uncapped;
  const RowResult<float> result = result_of(problem, totals, weight);
  if (is_first_thread) loss = result.loss;
  if (problem.wants_gradients) write_gradients<Stored, kIsStaged>(logits, totals.top, result, gradients);
  leave_cluster(blocks);
}

// A block takes up to kCopyThreads runs of one row.
constexpr int kCopyThreads = 128;

__global__ void __launch_bounds__(kCopyThreads)
    copy_kernel(const __grid_constant__ RowCopyProblem problem, int64_t pieces) {
  ptx::follow_previous_kernel();
  using Runs = softmax::Vectors<float, kRun>;
  const RowsView& source = problem.source;
  const RowsView& target = problem.target;
  const float scale = problem.scale ? *static_cast<const float*>(problem.scale) : 1;
  if (source.data == target.data && scale == 1) return;  // As is usual for a loss's gradient.
  for (int64_t item = blockIdx.x; item < problem.rows * pieces; item += gridDim.x) {
    const int64_t row = item / pieces;
    const int64_t first = (item % pieces * kCopyThreads + threadIdx.x) * kRun;
    if (first >= problem.channels || !target.has(row)) continue;
    const unsigned wanted = (1U << lesser(problem.channels - first, kRun)) - 1;
    const auto start_in = [&](const RowsView& view) {
      return view.offset(row) + first * view.channel_stride;
    };
    const float factor = problem.factors ? problem.factors[row] : 1;
    Runs::Values values = source.has(row) ? Runs::gather(source.data, source.dtype, start_in(source),
                                                         source.channel_stride, wanted)
                                          : Runs::filled(0);
    for (float& value : values.element) value = scale * (factor * value);
    Runs::scatter(target.data, target.dtype, start_in(target), target.channel_stride, wanted, values);
  }
}

void launch_weighing(const Queue& queue, const LossWeightsProblem& problem, std::byte* /*workspace*/) {
  if (problem.listed)
    send_values(queue, problem.table, problem.rows, [&](int64_t row) { return problem.listed[row]; });
  launch_following(queue, weigh_kernel, {1, kThreads, sizeof(Exchange)}, problem);
}

template <bool kIsStaged>
auto rows_kernel_for(DType dtype) {
  return dtype == DType::kF32   ? rows_kernel<float, kIsStaged>
         : dtype == DType::kF16 ? rows_kernel<__half, kIsStaged>
                                : rows_kernel<__nv_bfloat16, kIsStaged>;
}

template <bool kHasClusters>
void launch_rows(const Queue& queue, const LossRowsProblem& problem, std::byte* /*workspace*/) {
  const int blocks = kHasClusters ? clamped(ceil_div(problem.classes, kGoodSpan), 1, kMostBlocks) : 1;
  const int span = round_up(ceil_div(problem.classes, blocks), LossRowsProblem::kPitchStep);
  const size_t bytes = sizeof(Exchange) + span * sizeof(float);
  if (problem.wants_gradients && bytes <= static_cast<size_t>(queue.device.shared_memory)) {
    launch(queue, rows_kernel_for<true>(problem.dtype),
           {problem.rows * blocks, kThreads, bytes, blocks > 1 ? blocks : 0}, problem, blocks, span);
  } else {
    launch(queue, rows_kernel_for<false>(problem.dtype), {problem.rows, kThreads, sizeof(Exchange)}, problem,
           1, static_cast<int>(problem.classes));
  }
}

void launch_copy(const Queue& queue, const RowCopyProblem& problem, std::byte* /*workspace*/) {
  const int64_t pieces = ceil_div(problem.channels, kCopyThreads * kRun);
  // Several waves, but few enough to end soon where there is nothing to do.
  const int64_t most_blocks = int64_t{128} * queue.device.multiprocessors;
  launch_following(queue, copy_kernel, {lesser(problem.rows * pieces, most_blocks), kCopyThreads}, problem,
                   pieces);
}

}  // namespace

Kernel<LossWeightsProblem> select_kernel(const LossWeightsProblem& /*problem*/) {
  return offer<LossWeightsProblem, launch_weighing>("loss_weights");
}

Kernel<LossRowsProblem> select_kernel(const LossRowsProblem& problem, CudaPath path) {
  gpu::reject_f64("linear_cross_entropy", "cuda", problem.dtype);
  if (problem.classes > kMostClasses) {
    Checker{"linear_cross_entropy"}.fail<BackendError>(
        "weight has ", problem.classes, " classes, expected at most ", kMostClasses, " on the cuda back end");
  }
  return path == CudaPath::kHopper ? offer<LossRowsProblem, launch_rows<true>>("loss_rows")
                                   : offer<LossRowsProblem, launch_rows<false>>("loss_rows");
}

Kernel<RowCopyProblem> select_kernel(const RowCopyProblem& /*problem*/) {
  return offer<RowCopyProblem, launch_copy>("copy_rows");
}

}  // namespace seqkern::cuda
