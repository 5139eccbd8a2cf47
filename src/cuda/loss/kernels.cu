// The linear cross-entropy's kernels. A block takes a row, which it reads twice and writes once.
#include <cfloat>

#include "backend/loss_rules.h"
#include "cuda/candidate.h"
#include "cuda/element.cuh"
#include "cuda/exponential.cuh"
#include "cuda/lanes.cuh"
#include "cuda/loss/select.h"
#include "cuda/parcels.h"
#include "gpu/reject_f64.h"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

// A thread takes this many neighbours at once: 16 bytes of 16-bit gradients.
constexpr int kRun = 8;
static_assert(LossRowsProblem::kPitchStep % kRun == 0);

// The team of backend/loss_rules.h. Its reductions are barriers too.
struct Block {
  int64_t rank;
  int64_t size = kThreads;

  __device__ static float sum(float value) {
    return sum_over_lanes(exchange(sum_over_lanes(value, kWarpSize)), kWarps);
  }
  __device__ static float max(float value) {
    return maximum_over_lanes(exchange(maximum_over_lanes(value, kWarpSize)), kWarps);
  }

  // Gives each kWarps neighbouring lanes the values of all warps.
  __device__ static float exchange(float value) {
    __shared__ float of_warps[kWarps];
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return of_warps[threadIdx.x % kWarps];
  }
};

__global__ void __launch_bounds__(kThreads) weigh_kernel(const __grid_constant__ LossWeightsProblem problem) {
  weigh_rows<float>(problem, Block{threadIdx.x});
}

template <class T>
struct alignas(16) Run {
  T values[kRun];
};

// A row's logits after the bias, the scale and the cap.
struct Logits {
  const float* products;
  const float* bias;
  float scale;
  float cap;  // 0 for none.
  float inverse_cap;

  // The intrinsics are never fused with what follows, so a logit has the same bits wherever it is used.
  __device__ float scaled(float biased) const { return __fmul_rn(biased, scale); }
  __device__ float capped(float logit) const {
    return cap > 0 ? __fmul_rn(cap, tanhf(logit * inverse_cap)) : logit;
  }
  __device__ float uncapped_at(int64_t column) const {
    return scaled(products[column] + (bias ? bias[column] : 0));
  }

  __device__ Run<float> run_at(int64_t first) const {
    Run<float> run = *reinterpret_cast<const Run<float>*>(products + first);
    const Run<float> added = bias ? *reinterpret_cast<const Run<float>*>(bias + first) : Run<float>{};
#pragma unroll
    for (int index = 0; index < kRun; ++index)
      run.values[index] = capped(scaled(run.values[index] + added.values[index]));
    return run;
  }
};

__device__ __forceinline__ float power(float logit, float top) { return fast_exp2((logit - top) * kLog2e); }

__device__ __forceinline__ RowTotals<float> add_up(const Logits& logits, int64_t classes, int64_t label) {
  const float uncapped = label >= 0 ? logits.uncapped_at(label) : NAN;
  // A finite top keeps runs of -inf from giving NaN.
  RowTotals<float> own{-FLT_MAX, 0, 0};
  for (int64_t first = threadIdx.x * kRun; first < classes; first += kThreads * kRun) {
    const Run<float> run = logits.run_at(first);
    const int count = static_cast<int>(lesser(classes - first, kRun));
    const int labelled = static_cast<int>(clamped(label - first, -1, kRun));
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
  }
  const float top = Block::max(own.top);
  return {top, Block::sum(own.rest * power(own.top, top)), Block::sum(own.sum), logits.capped(uncapped),
          uncapped};
}

template <class Stored>
__global__ void __launch_bounds__(kThreads, 3) rows_kernel(const __grid_constant__ LossRowsProblem problem) {
  const int64_t row = blockIdx.x;
  const int64_t classes = problem.classes;
  const int64_t label = problem.table[row].label;
  float* products = static_cast<float*>(problem.logits) + row * problem.pitch;
  auto* gradients = reinterpret_cast<Run<Stored>*>(products);
  float& loss = static_cast<float*>(problem.losses)[row];
  if (label == LossRow::kIgnored) {
    if (threadIdx.x == 0) loss = 0;
    for (int64_t run = threadIdx.x; problem.wants_gradients && run * kRun < classes; run += kThreads)
      gradients[run] = Run<Stored>{};
    return;
  }
  const auto cap = static_cast<float>(problem.softcap);
  const Logits logits{products, static_cast<const float*>(problem.bias),
                      static_cast<float>(problem.logit_scale), cap, cap > 0 ? 1 / cap : 0};
  const RowTotals<float> totals = add_up(logits, classes, label);
  const RowResult<float> result = result_of(problem, totals, static_cast<const float*>(problem.weights)[row]);
  if (threadIdx.x == 0) loss = result.loss;
  if (!problem.wants_gradients) return;

  for (int64_t start = 0; start < classes; start += kThreads * kRun) {
    const int64_t first = start + threadIdx.x * kRun;
    const Run<float> run = first < classes ? logits.run_at(first) : Run<float>{};
    // Narrower gradients overwrite logits of other threads, though none beyond this step's.
    if constexpr (sizeof(Stored) < sizeof(float)) __syncthreads();
    const int labelled = static_cast<int>(clamped(label - first, -1, kRun));
    Run<Stored> rounded;
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      const float logit = run.values[index];
      const float tanh = cap > 0 ? logit * logits.inverse_cap : 0;
      const float gradient = (result.factor * power(logit, totals.top) + result.offset) * (1 - tanh * tanh);
      rounded.values[index] = Stored(index == labelled ? result.at_label : gradient);
    }
    if (first < classes) gradients[first / kRun] = rounded;
  }
}

// A block takes up to kCopyThreads * kCopiedEach channels of one row.
constexpr int kCopyThreads = 128;
constexpr int kCopiedEach = 4;

__global__ void __launch_bounds__(kCopyThreads)
    copy_kernel(const __grid_constant__ RowCopyProblem problem, int64_t pieces) {
  const float scale = problem.scale ? *static_cast<const float*>(problem.scale) : 1;
  for (int64_t item = blockIdx.x; item < problem.rows * pieces; item += gridDim.x) {
    const int64_t row = item / pieces;
    if (!problem.target.has(row)) continue;
    const int64_t first = item % pieces * kCopyThreads * kCopiedEach + threadIdx.x;
    const auto for_each_channel = [&](const RowsView& view, auto body) {
      const int64_t start = view.offset(row);
#pragma unroll
      for (int index = 0; index < kCopiedEach; ++index) {
        const int64_t channel = first + index * kCopyThreads;
        if (channel < problem.channels) body(index, start + channel * view.channel_stride);
      }
    };
    const auto read = [&](const RowsView& view, float(&values)[kCopiedEach]) {
      if (!view.has(row)) return;
      for_each_channel(
          view, [&](int index, int64_t at) { values[index] = load_element(view.data, view.dtype, at); });
    };
    float source[kCopiedEach] = {};
    float addend[kCopiedEach] = {};
    read(problem.source, source);
    read(problem.addend, addend);
    for_each_channel(problem.target, [&](int index, int64_t at) {
      store_element(problem.target.data, problem.target.dtype, at, scale * source[index] + addend[index]);
    });
  }
}

void launch_weighing(const Queue& queue, const LossWeightsProblem& problem, std::byte* /*workspace*/) {
  if (problem.listed)
    send_values(queue, problem.table, problem.rows, [&](int64_t row) { return problem.listed[row]; });
  launch(queue, weigh_kernel, {1, kThreads}, problem);
}

void launch_rows(const Queue& queue, const LossRowsProblem& problem, std::byte* /*workspace*/) {
  const auto kernel = problem.dtype == DType::kF32   ? rows_kernel<float>
                      : problem.dtype == DType::kF16 ? rows_kernel<__half>
                                                     : rows_kernel<__nv_bfloat16>;
  launch(queue, kernel, {problem.rows, kThreads}, problem);
}

void launch_copy(const Queue& queue, const RowCopyProblem& problem, std::byte* /*workspace*/) {
  const int64_t pieces = ceil_div(problem.channels, kCopyThreads * kCopiedEach);
  launch(queue, copy_kernel, {lesser(problem.rows * pieces, kMaxBlocks), kCopyThreads}, problem, pieces);
}

}  // namespace

Kernel<LossWeightsProblem> select_kernel(const LossWeightsProblem& /*problem*/) {
  return offer<LossWeightsProblem, launch_weighing>("loss_weights");
}

Kernel<LossRowsProblem> select_kernel(const LossRowsProblem& problem) {
  gpu::reject_f64("linear_cross_entropy", "cuda", problem.dtype);
  return offer<LossRowsProblem, launch_rows>("loss_rows");
}

Kernel<RowCopyProblem> select_kernel(const RowCopyProblem& /*problem*/) {
  return offer<RowCopyProblem, launch_copy>("copy_rows");
}

}  // namespace seqkern::cuda
