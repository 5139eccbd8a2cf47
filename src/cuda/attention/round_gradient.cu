#include "cuda/attention/round_gradient.h"

#include "cuda/attention/round_strip.cuh"
#include "cuda/attention/scores.cuh"
#include "cuda/launch_following.cuh"
#include "cuda/longformer/gathered_tile.h"

namespace seqkern::cuda {
namespace {

constexpr int kWarps = GradientSums::kRowPadding / GradientSums::kStripRows;
constexpr int kThreads = kWarps * kWarpSize;

struct Unscaled : InOrder {
  __device__ float operator()(int64_t /*item*/) const { return 1; }
};

struct QueryScale : InOrder {
  AttentionInputs inputs;

  __device__ float operator()(int64_t item) const {
    return static_cast<float>(inputs.scale) * validity(inputs, inputs.pattern(item));
  }
};

struct Gathered : Unscaled {
  TokenIndex tokens;

  __device__ bool has_row(int64_t item, uint32_t row) const {
    return GatheredTile::key_in(row) < tokens.global_count(item);
  }
  __device__ uint32_t token(int64_t item, uint32_t row) const {
    return tokens.positions(item)[GatheredTile::key_in(row)];
  }
};

template <class T, class Scale>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const GradientSums sums, const HeadsView gradient, const __grid_constant__ Scale scale) {
  ptx::follow_previous_kernel();
  // Backwards, since the last sums are the ones still in L2.
  const uint32_t strip = sums.strips() - 1 - (blockIdx.x * kWarps + threadIdx.x / kWarpSize);
  round_strip<T>(sums, strip, gradient, scale);
}

template <class Scale>
void round_scaled(const Queue& queue, const GradientSums& sums, const HeadsView& gradient,
                  const Scale& scale) {
  const auto kernel =
      gradient.dtype == DType::kF16 ? round_kernel<Float16, Scale> : round_kernel<BFloat16, Scale>;
  launch_following(queue, kernel, {sums.strips() / kWarps, kThreads}, sums, gradient, scale);
}

}  // namespace

void round_gradient(const Queue& queue, const GradientSums& sums, const HeadsView& gradient) {
  round_scaled(queue, sums, gradient, Unscaled{});
}

void round_query_gradient(const Queue& queue, const GradientSums& sums,
                          const AttentionBackwardProblem& problem) {
  round_scaled(queue, sums, problem.dq, QueryScale{{}, problem});
}

void round_gathered_gradient(const Queue& queue, const GradientSums& sums, const HeadsView& gradient,
                             const TokenIndex& tokens) {
  round_scaled(queue, sums, gradient, Gathered{{}, tokens});
}

}  // namespace seqkern::cuda
