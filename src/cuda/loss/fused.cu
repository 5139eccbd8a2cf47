// A FusedLossProblem on Hopper. The product leaves powers and each tile's totals (powers.cuh), from which a
// block for each row finds its loss and its factor. Only a row that one factor cannot serve is read again.
#include <cuda_bf16.h>

#include <cfloat>

#include "backend/workspace.h"
#include "cuda/loss/powers.cuh"
#include "cuda/loss/select.h"
#include "cuda/loss/short_totals.h"
#include "cuda/matmul/hopper/kernel.cuh"

namespace seqkern::cuda {
namespace loss {
namespace {

struct Factors {
  float* wide;
  void* narrow;
  void* x;
  int channels;
};

// All threads get them. `top` is near the largest logit, and is the label's if that outweighs every tile.
__device__ __forceinline__ LogitTotals<float> add_up(const TileTotals* tiles, int count, float at_label) {
  float top = fmaxf(at_label, -FLT_MAX);
  for (int tile = threadIdx.x; tile < count; tile += kThreads)
    top = fmaxf(top, tiles[tile].base + __logf(tiles[tile].rest));
  top = Block::max(top);
  float rest = 0;
  float sum = 0;
  for (int tile = threadIdx.x; tile < count; tile += kThreads) {
    const TileTotals own = tiles[tile];
    rest += own.rest == 0 ? 0 : own.rest * power(own.base, top);
    sum += own.sum;
  }
  return {top, Block::sum(rest), Block::sum(sum), at_label};
}

// Each power of the row becomes factor_of(its tile) * power + offset.
template <class Stored, class FactorOf>
__device__ __forceinline__ void rescale(Stored* powers, int classes, FactorOf factor_of, float offset) {
  constexpr int kAtOnce = 4;  // So that enough loads are under way.
  auto* runs = reinterpret_cast<Run<Stored>*>(powers);
  const int count = ceil_div(classes, kRun);
  for (int first = threadIdx.x; first < count; first += kAtOnce * kThreads) {
    Run<Stored> loaded[kAtOnce];
    float factors[kAtOnce];
    for (int index = 0; index < kAtOnce; ++index) {
      const int run = min(first + index * kThreads, count - 1);
      loaded[index] = runs[run];
      factors[index] = factor_of(run / (kTileClasses / kRun));
    }
    for (int index = 0; index < kAtOnce; ++index) {
      for (Stored& value : loaded[index].values)
        value = fmaf(static_cast<float>(value), factors[index], offset);
      if (first + index * kThreads < count) runs[first + index * kThreads] = loaded[index];
    }
  }
}

template <class Stored>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ PowersOptions options, const Factors factors) {
  ptx::follow_previous_kernel();
  const LossRowsProblem& problem = options.problem;
  const int64_t row = blockIdx.x;
  const auto label = static_cast<int>(problem.table[row].label);
  const auto leave = [&](float loss, float factor) {
    if (threadIdx.x != 0) return;
    static_cast<float*>(problem.losses)[row] = loss;
    factors.wide[row] = factor;
    static_cast<Stored*>(factors.narrow)[row] = factor;
  };
  if (label == LossRow::kIgnored) return leave(0, 0);

  const TileTotals* tiles = options.totals + row * options.tiles;
  const float uncapped = label >= 0 ? options.uncapped[row] : NAN;
  const float weight = static_cast<const float*>(problem.weights)[row];
  LogitTotals<float> totals =
      add_up(tiles, options.tiles, options.rule.cap > 0 ? options.rule.capped(uncapped) : uncapped);
  totals.uncapped = uncapped;
  bool is_usual = problem.dtype == DType::kBF16 && !options.smooths && fabsf(totals.top) <= kUsualLogit;
  for (int tile = threadIdx.x; tile < options.tiles; tile += kThreads) is_usual &= tiles[tile].base == 0;
  is_usual = __syncthreads_and(is_usual);

  const RowResult<float> result = result_of(problem, totals, is_usual ? 1 : weight);
  const float unit = is_usual ? result.factor * power(0, totals.top) : 1;
  const float factor = is_usual ? unit * weight : 1;
  leave(result.loss, factor);
  if (!problem.wants_gradients) return;

  Stored* powers = static_cast<Stored*>(problem.logits) + row * problem.pitch;
  if (is_usual) {
    Stored* x = static_cast<Stored*>(factors.x) + row * factors.channels;
    rescale(
        x, factors.channels, [&](int) { return factor; }, 0);
  } else {
    const float unlifted = result.factor * fast_exp2(-options.lift_bits);
    const auto factor_of = [&](int tile) {
      return unlifted * (tiles[tile].rest == 0 ? 0 : power(tiles[tile].base, totals.top));
    };
    rescale(powers, static_cast<int>(problem.classes), factor_of, result.offset);
    __syncthreads();
  }
  if (threadIdx.x == 0 && label >= 0) powers[label] = result.at_label / unit;
}

PowersOptions options_of(const LossRowsProblem& problem, WorkspaceCarver& carver) {
  const auto tiles = static_cast<int>(ceil_div(problem.classes, kTileClasses));
  return {.problem = problem,
          .rule = LogitRule(problem),
          .lift_bits = problem.dtype == DType::kF16 ? 15.0F : 0.0F,
          .smooths = problem.label_smoothing > 0,
          .tiles = tiles,
          .totals = carver.take<TileTotals>(problem.rows, tiles),
          .uncapped = carver.take<float>(problem.rows)};
}

void launch_fused(const Queue& queue, const FusedLossProblem& problem, std::byte* workspace) {
  namespace hopper = matmul::hopper;
  WorkspaceCarver carver(workspace);
  const PowersOptions options = options_of(problem.rows, carver);
  hopper::launch_with<float, kTileClasses, Powers>(
      queue, hopper::parameters_of_whole_sums(problem.product, kTileClasses, problem.rows.wants_gradients),
      options);
  const Factors factors{problem.factors, problem.narrow_factors, problem.x,
                        static_cast<int>(problem.product.k.size)};
  launch_following(queue,
                   problem.rows.dtype == DType::kF16 ? finish_kernel<__half> : finish_kernel<__nv_bfloat16>,
                   {problem.rows.rows, kThreads, sizeof(Exchange)}, options, factors);
  if (problem.dweight) add_to(queue, *problem.dweight);
}

}  // namespace
}  // namespace loss

Candidate<FusedLossProblem> offer_kernel(const FusedLossProblem& problem, const DeviceInfo& device,
                                         CudaPath path) {
  // Tensor cores round their sums toward zero, so that longer ones would miss the loss's bound.
  constexpr int64_t kMostChannels = 8192;
  const MatmulProblem& product = problem.product;
  // Smoothing under a cap needs each logit's slope apart from its power.
  const bool needs_slopes = problem.rows.softcap > 0 && problem.rows.label_smoothing > 0;
  // The sums cannot be split, so a few long ones would leave the device idle.
  constexpr int64_t kShortSum = 512;
  const int64_t tiles =
      ceil_div(product.m.size, matmul::hopper::kTileRows) * ceil_div(product.n.size, loss::kTileClasses);
  const bool idles = product.k.size > kShortSum && tiles < device.multiprocessors;
  if (path != CudaPath::kHopper || needs_slopes || idles || product.k.size == 0 ||
      product.k.size > kMostChannels || product.k.size % loss::kRun != 0 || !matmul::suits_hopper(product) ||
      !matmul::hopper_reads_x(product.transposed()) ||
      (problem.dweight && !loss::can_add_to(*problem.dweight))) {
    return std::nullopt;
  }
  WorkspaceCarver carver;
  loss::options_of(problem.rows, carver);
  return offer<FusedLossProblem, loss::launch_fused>("fused_loss", carver.size());
}

}  // namespace seqkern::cuda
