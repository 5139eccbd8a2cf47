// A warp's matrix products, of operands in shared memory whose rows are kPitch bytes apart.
//
// f32 keeps its accuracy: each operand is split into a TF32 and a remainder, and the three largest of the
// four products are added. Tensor cores truncate their sums, which over a long chain is a bias beyond f32's
// rounding. So chains are kept short, and ordinary additions join them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/pairs.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragments.cuh"

namespace seqkern::cuda {

// f32 products skip unused channels in steps of this many.
inline constexpr int kChannelStep = 32;

template <int kCount>
struct SplitFloats {
  uint32_t high[kCount];
  uint32_t low[kCount];

  SplitFloats() = default;
  __device__ __forceinline__ explicit SplitFloats(const uint32_t (&bits)[kCount]) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      high[index] = bits[index] & 0xFFFFE000;
      low[index] = __float_as_uint(__uint_as_float(bits[index]) - __uint_as_float(high[index]));
    }
  }
};

// kSwapped gives the bits that the product has with a and b exchanged.
template <bool kSwapped = false>
__device__ __forceinline__ void add_split_product(float (&sums)[4], const SplitFloats<4>& a,
                                                  const SplitFloats<2>& b) {
  if (!kSwapped) ptx::mma<float>(sums, a.low, b.high[0], b.high[1]);
  ptx::mma<float>(sums, a.high, b.low[0], b.low[1]);
  if (kSwapped) ptx::mma<float>(sums, a.low, b.high[0], b.high[1]);
  ptx::mma<float>(sums, a.high, b.high[0], b.high[1]);
}

// sums += a b^T over the first `channels` of each row. `a` is the warp's first row.
template <class T, int kPitch, bool kSwapped, int kM, int kN>
__device__ __forceinline__ void add_dot_products(Fragments<kM, kN>& sums, const std::byte* a,
                                                 const std::byte* b, int channels) {
  const unsigned lane = threadIdx.x % kWarpSize;
  a += lane % 16 * kPitch + lane / 16 * 16;
  b += (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
  uint32_t rows[kM][4];
  uint32_t columns[4];

  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int byte = 0; byte < 2 * channels; byte += 32) {
#pragma unroll
      for (int m = 0; m < kM; ++m) ptx::load_matrices(rows[m], a + 16 * m * kPitch + byte);
#pragma unroll
      for (int n = 0; n < kN; n += 2) {
        ptx::load_matrices(columns, b + 8 * n * kPitch + byte);
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          ptx::mma<T>(sums.fragment[m][n], rows[m], columns[0], columns[1]);
          ptx::mma<T>(sums.fragment[m][n + 1], rows[m], columns[2], columns[3]);
        }
      }
    }
  } else {
#pragma unroll 1
    for (int first = 0; first < channels;
         first += kChannelStep, a += 4 * kChannelStep, b += 4 * kChannelStep) {
      Fragments<kM, kN> chain;
#pragma unroll
      for (int byte = 0; byte < 4 * kChannelStep; byte += 32) {
        SplitFloats<4> left[kM];
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          ptx::load_matrices(rows[m], a + 16 * m * kPitch + byte);
          left[m] = SplitFloats<4>(rows[m]);
        }
#pragma unroll
        for (int n = 0; n < kN; ++n) {
          if (n % 2 == 0) ptx::load_matrices(columns, b + 8 * n * kPitch + byte);
          const SplitFloats<2> right({columns[n % 2 * 2], columns[n % 2 * 2 + 1]});
#pragma unroll
          for (int m = 0; m < kM; ++m) add_split_product<kSwapped>(chain.fragment[m][n], left[m], right);
        }
      }
      sums.for_each([&](float& sum, int row, int column) { sum += chain.at(row, column); });
    }
  }
}

// Sums of one product as the left operand of the next, without leaving their registers.
template <class T, int kM, int kK>
struct Weights {
  static constexpr int kSteps = kK * sizeof(T) / 4;

  uint32_t step[kSteps][kM][4];

  Weights() = default;

  __device__ __forceinline__ explicit Weights(const Fragments<kM, kK>& from) {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
#pragma unroll
      for (int m = 0; m < kM; ++m) {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          if constexpr (sizeof(T) == 2) {
            const float* pair = from.fragment[m][2 * k + index / 2] + index % 2 * 2;
            step[k][m][index] = pack<T>(pair[0], pair[1]);
          } else {
            // The even columns come first, and the right operand's rows are read in the same order.
            step[k][m][index] = __float_as_uint(from.fragment[m][k][index % 2 * 2 + index / 2]);
          }
        }
      }
    }
  }

  // These two are for 16-bit types, and take the address of the first element in shared memory.
  template <int kPitch>
  __device__ __forceinline__ void store(std::byte* to) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    to += lane / 4 * kPitch + lane % 4 * 4;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
#pragma unroll
      for (int m = 0; m < kM; ++m) {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          *reinterpret_cast<uint32_t*>(to + (2 * m + index % 2) * 8 * kPitch + (2 * k + index / 2) * 16) =
              step[k][m][index];
        }
      }
    }
  }

  template <int kPitch>
  __device__ __forceinline__ static Weights transposed(const std::byte* from) {
    static_assert(kSteps == 1);
    const unsigned lane = threadIdx.x % kWarpSize;
    from += (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    Weights weights;
#pragma unroll
    for (int m = 0; m < kM; ++m) ptx::load_transposed_matrices(weights.step[0][m], from + 32 * m);
    return weights;
  }
};

template <class T, int kM, int kK>
__device__ __forceinline__ Weights<T, kM, kK> as_weights(const Fragments<kM, kK>& sums) {
  return Weights<T, kM, kK>(sums);
}

// sums += weights b. Sums beyond the first `channels` may be left as they are.
template <int kPitch, class T, int kM, int kK, int kN>
__device__ __forceinline__ void add_weighted_rows(Fragments<kM, kN>& sums, const Weights<T, kM, kK>& weights,
                                                  const std::byte* b, int channels) {
  const unsigned lane = threadIdx.x % kWarpSize;
  if constexpr (sizeof(T) == 2) {
    b += lane % 16 * kPitch + lane / 16 * 16;
#pragma unroll
    for (int k = 0; k < weights.kSteps; ++k) {
#pragma unroll
      for (int n = 0; n < kN; n += 2) {
        uint32_t columns[4];
        ptx::load_transposed_matrices(columns, b + 16 * k * kPitch + 16 * n);
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          ptx::mma<T>(sums.fragment[m][n], weights.step[k][m], columns[0], columns[1]);
          ptx::mma<T>(sums.fragment[m][n + 1], weights.step[k][m], columns[2], columns[3]);
        }
      }
    }
  } else {
    constexpr int kGroup = kChannelStep / 8;
    const auto* words = reinterpret_cast<const uint32_t*>(b + lane % 4 * 2 * kPitch) + lane / 4;
#pragma unroll
    for (int first = 0; first < kN; first += kGroup) {
      if (8 * first >= channels) break;
      Fragments<kM, kGroup> chain;
#pragma unroll
      for (int k = 0; k < weights.kSteps; ++k) {
#pragma unroll
        for (int n = 0; n < kGroup; ++n) {
          const uint32_t* word = words + 2 * k * kPitch + 8 * (first + n);
          const SplitFloats<2> right({word[0], word[kPitch / 4]});
#pragma unroll
          for (int m = 0; m < kM; ++m) {
            add_split_product(chain.fragment[m][n], SplitFloats<4>(weights.step[k][m]), right);
          }
        }
      }
      chain.for_each([&](float& value, int row, int column) { sums.at(row, 2 * first + column) += value; });
    }
  }
}

}  // namespace seqkern::cuda
