#include "cuda/attention/round_gradient.h"

#include "cuda/attention/scores.cuh"
#include "cuda/launch.cuh"
#include "cuda/longformer/gathered_tile.h"
#include "cuda/pairs.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kWarps = GradientSums::kRowPadding / GradientSums::kStripRows;
constexpr int kThreads = kWarps * kWarpSize;

// Each of these says where the rows of an item's sums go, and gives their factor.
struct InOrder {
  __device__ static bool has_row(int64_t /*item*/, uint32_t /*row*/) { return true; }
  __device__ static uint32_t token(int64_t /*item*/, uint32_t row) { return row; }
};

struct Unscaled : InOrder {
  __device__ float operator()(int64_t /*item*/) const { return 1; }
};

struct QueryScale : InOrder {
  AttentionInputs inputs;

  __device__ float operator()(int64_t item) const {
    return static_cast<float>(inputs.scale) * validity(inputs, inputs.pattern(item));
  }
};

struct LongformerQueryScale : QueryScale {
  TokenIndex tokens;

  __device__ float operator()(int64_t item) const {
    return tokens.is_valid(item) ? QueryScale::operator()(item) : NAN;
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

// A warp takes a strip. A lane takes what four lanes of a fragment held: 8 channels of two rows.
template <class T, class Scale>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const GradientSums sums, const HeadsView gradient, const __grid_constant__ Scale scale) {
  constexpr int kChannels = GradientSums::kFragmentChannels;
  // Backwards, since the last sums are the ones still in L2.
  const uint32_t strip = sums.strips() - 1 - (blockIdx.x * kWarps + threadIdx.x / kWarpSize);
  const uint32_t item = strip / sums.strips_per_head / sums.heads;
  const uint32_t head = strip / sums.strips_per_head % sums.heads;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t row = strip % sums.strips_per_head * GradientSums::kStripRows + lane / 4;
  if (!scale.has_row(item, row)) return;  // Nor then the one 8 below.
  const float factor = scale(item);

#pragma unroll 2
  for (int channel = lane % 4 * kChannels; channel < sums.channels; channel += 4 * kChannels) {
    const auto* fragment = reinterpret_cast<const float4*>(sums.fragment(strip, channel));
    const float4* from = fragment + (sums.by_register ? lane / 4 : lane / 4 * 4);
    const int step = sums.by_register ? kWarpSize / 4 : 1;
    float4 held[4] = {from[0], from[step], from[2 * step], from[3 * step]};
    if (sums.by_register) {
      const float4 a = held[0], b = held[1], c = held[2], d = held[3];
      held[0] = {a.x, b.x, c.x, d.x};
      held[1] = {a.y, b.y, c.y, d.y};
      held[2] = {a.z, b.z, c.z, d.z};
      held[3] = {a.w, b.w, c.w, d.w};
    }
    uint32_t upper[4];
    uint32_t lower[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      upper[i] = pack<T>(held[i].x * factor, held[i].y * factor);
      lower[i] = pack<T>(held[i].z * factor, held[i].w * factor);
    }
    const auto write = [&](uint32_t to_row, const uint32_t(&pairs)[4]) {
      if (to_row >= sums.rows || !scale.has_row(item, to_row)) return;
      *static_cast<uint4*>(gradient.at(item, head, scale.token(item, to_row), channel)) = {
          pairs[0], pairs[1], pairs[2], pairs[3]};
    };
    write(row, upper);
    write(row + 8, lower);
  }
}

template <class Scale>
void round_scaled(const Queue& queue, const GradientSums& sums, const HeadsView& gradient,
                  const Scale& scale) {
  const auto kernel =
      gradient.dtype == DType::kF16 ? round_kernel<Float16, Scale> : round_kernel<BFloat16, Scale>;
  launch(queue, kernel, {sums.strips() / kWarps, kThreads}, sums, gradient, scale);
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

void round_query_gradient(const Queue& queue, const GradientSums& sums,
                          const AttentionBackwardProblem& problem, const TokenIndex& tokens) {
  round_scaled(queue, sums, problem.dq, LongformerQueryScale{{{}, problem}, tokens});
}

}  // namespace seqkern::cuda
