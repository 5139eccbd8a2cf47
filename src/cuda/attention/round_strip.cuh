// One strip of a gradient's sums, on its way to the tensor.
#pragma once

#include "core/views.h"
#include "cuda/attention/gradient_sums.h"
#include "cuda/attention/transpose.cuh"
#include "cuda/pairs.cuh"

namespace seqkern::cuda {

// A warp calls it. token_of(row of the strip) says where that goes, or is negative for nowhere; then so is
// the row 8 below. Of four fragments, a lane reads what it would hold, and writes two rows of one.
// kByRegister is that of the sums: a choice between two loads would make each wait for the one before.
template <class T, bool kByRegister = false, class TokenOf>
__device__ __forceinline__ void round_strip(const GradientSums& sums, uint32_t strip, float factor,
                                            const HeadsView& gradient, int origin, int head, TokenOf token_of,
                                            bool is_zero = false) {
  constexpr int kChannels = GradientSums::kFragmentChannels;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int first = 0; first < sums.channels; first += 4 * kChannels) {
    float4 held[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * kChannels >= sums.channels || token_of(lane / 4) < 0 || is_zero) continue;
      const float* from = sums.fragment(strip, first) + i * kChannels * GradientSums::kStripRows;
      held[i] = kByRegister ? float4{from[lane], from[lane + 32], from[lane + 64], from[lane + 96]}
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
    const auto write = [&](int token, const uint4& eight) {
      if (channel >= sums.channels || token < 0) return;
      *reinterpret_cast<uint4*>(static_cast<T*>(gradient.data) + gradient.offset(origin, head, token) +
                                channel) = eight;
    };
    write(token_of(lane / 4), transpose_among_four(upper));
    write(token_of(lane / 4 + 8), transpose_among_four(lower));
  }
}

// The rows of a sequence of `length` tokens, from `first` on.
struct InOrder {
  int first;
  int length;

  __device__ __forceinline__ int operator()(int row) const { return first + row < length ? first + row : -1; }
};

}  // namespace seqkern::cuda
