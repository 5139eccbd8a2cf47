// One strip of a gradient's sums, on its way to the tensor.
#pragma once

#include "core/views.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/transpose.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda {

// A Scale says where the rows of an item's sums go, and its call gives their factor.
struct InOrder {
  __device__ static bool has_row(int64_t /*item*/, uint32_t /*row*/) { return true; }
  __device__ static uint32_t token(int64_t /*item*/, uint32_t row) { return row; }
};

// A warp calls it. Of four fragments, a lane reads what it would hold, and writes two rows of one.
template <class T, class Scale>
__device__ __forceinline__ void round_strip(const GradientSums& sums, uint32_t strip,
                                            const HeadsView& gradient, const Scale& scale) {
  constexpr int kChannels = GradientSums::kFragmentChannels;
  const uint32_t item = strip / sums.strips_per_head / sums.heads;
  const uint32_t head = strip / sums.strips_per_head % sums.heads;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t row = strip % sums.strips_per_head * GradientSums::kStripRows + lane / 4;
  const float factor = scale(item);

#pragma unroll 1
  for (int first = 0; first < sums.channels; first += 4 * kChannels) {
    float4 held[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * kChannels >= sums.channels || !scale.has_row(item, row))
        continue;  // Nor then the one 8 below.
      const float* from = sums.fragment(strip, first) + i * kChannels * GradientSums::kStripRows;
      held[i] = sums.by_register ? float4{from[lane], from[lane + 32], from[lane + 64], from[lane + 96]}
                                 : reinterpret_cast<const float4*>(from)[lane];
    }
    uint32_t upper[4];
    uint32_t lower[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      upper[i] = pack<T>(held[i].x * factor, held[i].y * factor);
      lower[i] = pack<T>(held[i].z * factor, held[i].w * factor);
    }
    const int channel = first + lane % 4 * kChannels;
    const auto write = [&](uint32_t to_row, const uint4& eight) {
      if (channel >= sums.channels || to_row >= sums.rows || !scale.has_row(item, to_row)) return;
      *static_cast<uint4*>(gradient.at(item, head, scale.token(item, to_row), channel)) = eight;
    };
    write(row, transpose_among_four(upper));
    write(row + 8, transpose_among_four(lower));
  }
}

}  // namespace seqkern::cuda
