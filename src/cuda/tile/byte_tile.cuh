// Rows of int8 or e4m3 in shared memory. A product widens them to f16 in its registers, which is exact.
//
// A lane gets four neighbouring bytes of a row where the tensor cores want two pairs. So within every 16
// channels the products have an order of their own: lane t of a row's four holds channels 4 t to 4 t + 3.
#pragma once

#include <cuda_fp16.h>

#include "cuda/tile/shared_tile.cuh"

namespace seqkern::cuda {

// The pairs of f16 for a word's bytes 0 and 1, and 2 and 3. If kAlternate, for 0 and 2, and 1 and 3.
template <DType kType, bool kAlternate>
__device__ __forceinline__ uint2 widen(uint32_t bytes) {
  const auto pairs_of = [](uint32_t word, uint32_t high_byte) {
    return uint2{__byte_perm(word, high_byte, kAlternate ? 0x4240 : 0x4140),
                 __byte_perm(word, high_byte, kAlternate ? 0x4341 : 0x4342)};
  };
  const auto halves = [](uint32_t pair) { return bits_as<__half2>(pair); };
  uint2 pairs;
  if constexpr (kType == DType::kI8) {
    // Under the high byte of 1024, a byte counts ones.
    pairs = pairs_of(bytes ^ 0x80808080, 0x64);
    const auto centred = [&](uint32_t pair) {
      return bits_as<uint32_t>(__hsub2(halves(pair), halves(0x64806480)));
    };
    return {centred(pairs.x), centred(pairs.y)};
  } else {
#if __CUDA_ARCH__ >= 890
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
        " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(kAlternate ? __byte_perm(bytes, 0, 0x3120) : bytes));
    return pairs;
#else
    // As Float8E4M3 does it. Only NaN's magnitude carries into the exponent's highest bit.
    pairs = pairs_of(bytes, 0);
    const auto widened = [&](uint32_t pair) {
      const uint32_t magnitudes = pair << 7 & 0x3F803F80;
      const uint32_t fields =
          magnitudes | (pair << 8 & 0x80008000) | ((magnitudes + 0x00800080) & 0x40004000);
      return bits_as<uint32_t>(__hmul2(halves(fields), halves(0x5C005C00)));
    };
    return {widened(pairs.x), widened(pairs.y)};
#endif
  }
}

// It holds kWidth channels from `first_channel` on. Shape is that of shared_tile.cuh. To fetch a tile, each
// lane finds a row or two, and their warp copies them. That serves for rows of any type, with the channels
// counting bytes.
template <class Shape, int kRows, int kWidth>
class ByteTile {
  static constexpr int kWarpRows = kRows * kWarpSize / Shape::kThreads;
  static constexpr int kAtOnce = kWarpRows < kWarpSize ? kWarpRows : kWarpSize;

 public:
  static constexpr int kPitch = kWidth + 16;
  static constexpr int kBytes = kRows * kPitch;
  static constexpr int kOwnRows = kWarpRows / kAtOnce;

  __device__ __forceinline__ ByteTile(std::byte* data, DType dtype, int first_channel = 0)
      : data_(data), dtype_(dtype), first_channel_(first_channel) {}

  __device__ __forceinline__ std::byte* data() const { return data_; }
  __device__ __forceinline__ std::byte* margin(int row) const { return data_ + row * kPitch + kWidth; }

  __device__ __forceinline__ static int own_row(int index) {
    return warp_row() + index * kAtOnce + threadIdx.x % kAtOnce;
  }

  // A row that starts at null is read as zeros.
  __device__ __forceinline__ void fetch(const void* const (&own_starts)[kOwnRows], int channels) {
    constexpr int kAcross = kWidth < 128 ? kWidth / 16 : 8;
    const int lane = threadIdx.x % kWarpSize;
    const int channel = lane % kAcross * 16;
    std::byte* to = data_ + (warp_row() + lane / kAcross) * kPitch + channel;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kWarpSize / kAcross) {
      const uint64_t start = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_starts[row / kAtOnce]),
                                         row % kAtOnce + lane / kAcross);
#pragma unroll
      for (int step = 0; step < kWidth; step += kAcross * 16) {
        if (step + kAcross * 16 > kWidth && step + channel >= kWidth) break;
        const int from = first_channel_ + channel + step;
        // With a cache hint, ptxas 13 makes an illegal instruction of this copy.
        ptx::copy_async<16>(to + row * kPitch + step, reinterpret_cast<const std::byte*>(start) + from,
                            start != 0 && from < channels);
      }
    }
    ptx::commit_copies();
  }

  // sums += left this^T. `left` is the warp's first row of f16, with the channels in the products' order.
  template <int kLeftPitch, int kM, int kN>
  __device__ __forceinline__ void add_dot_products(const std::byte* left, Fragments<kM, kN>& sums) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    left += lane % 16 * kLeftPitch + lane / 16 * 16;
    const std::byte* own = data_ + lane * kPitch;
    with_type([&]<DType kType>() {
#pragma unroll(kWidth <= 256 ? 16 : 4)
      for (int channel = 0; channel < kWidth; channel += 16) {
        uint32_t rows[kM][4];
#pragma unroll
        for (int m = 0; m < kM; ++m) ptx::load_matrices(rows[m], left + 16 * m * kLeftPitch + 2 * channel);
        uint32_t words[4];
#pragma unroll
        for (int n = 0; n < kN; ++n) {
          if (n % 4 == 0) ptx::load_matrices(words, own + 8 * n * kPitch + channel);
          const uint2 pairs = widen<kType, false>(words[n % 4]);
#pragma unroll
          for (int m = 0; m < kM; ++m) ptx::mma<Float16>(sums.fragment[m][n], rows[m], pairs.x, pairs.y);
        }
      }
    });
  }

  // sums += weights this, which leaves the channels for put_in_order.
  template <int kM, int kK>
  __device__ __forceinline__ void add_weighted(const Weights<Float16, kM, kK>& weights,
                                               Fragments<kM, kWidth / 8>& sums) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const std::byte* own = data_ + lane % 16 * kPitch + lane / 16 * 16;
    with_type([&]<DType kType>() {
#pragma unroll
      for (int k = 0; k < kK / 2; ++k) {
        uint32_t words[4];
#pragma unroll
        for (int n = 0; n < kWidth / 8; n += 2) {
          // A word has two channels of two rows.
          if (n % 4 == 0) ptx::load_transposed_matrices(words, own + 16 * k * kPitch + 8 * n);
          const uint2 upper = widen<kType, true>(words[n % 4]);
          const uint2 lower = widen<kType, true>(words[n % 4 + 1]);
#pragma unroll
          for (int m = 0; m < kM; ++m) {
            ptx::mma<Float16>(sums.fragment[m][n], weights.step[k][m], upper.x, lower.x);
            ptx::mma<Float16>(sums.fragment[m][n + 1], weights.step[k][m], upper.y, lower.y);
          }
        }
      }
    });
  }

  // Of every 16 channels, one fragment has the even and the next the odd. A lane trades its two pairs of
  // neighbours for the ones that it would hold of 16-bit rows.
  template <class Sums>
  __device__ __forceinline__ static void put_in_order(Sums& sums) {
    const int place = threadIdx.x % 4;
    const bool is_odd = place % 2 != 0;
#pragma unroll
    for (int row = 0; row < Sums::kLaneRows; ++row) {
#pragma unroll
      for (int column = 0; column < Sums::kLaneColumns; column += 4) {
        float ordered[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float low = sums.at(row, column + 2 * half);
          const float high = sums.at(row, column + 2 * half + 1);
          const float first = __shfl_sync(kAllLanes, place < 2 ? low : high, place / 2 + (is_odd ? 2 : 0), 4);
          const float second =
              __shfl_sync(kAllLanes, place < 2 ? high : low, place / 2 + (is_odd ? 0 : 2), 4);
          ordered[half] = is_odd ? second : first;
          ordered[half + 2] = is_odd ? first : second;
        }
#pragma unroll
        for (int index = 0; index < 4; ++index) sums.at(row, column + index) = ordered[index];
      }
    }
  }

 private:
  __device__ __forceinline__ static int warp_row() {
    return threadIdx.x % Shape::kThreads / kWarpSize * kWarpRows;
  }

  template <class Visit>
  __device__ __forceinline__ void with_type(Visit visit) const {
    if (dtype_ == DType::kI8) {
      visit.template operator()<DType::kI8>();
    } else {
      visit.template operator()<DType::kF8E4M3>();
    }
  }

  std::byte* data_;
  DType dtype_;
  int first_channel_;
};

}  // namespace seqkern::cuda
