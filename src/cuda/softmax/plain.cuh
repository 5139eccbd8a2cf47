// What the kernels of plain.h share.
#pragma once

#include <bit>
#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/softmax/arithmetic.cuh"
#include "cuda/softmax/plain.h"
#include "cuda/softmax/vectors.cuh"
#include "gpu/softmax/traits.h"

namespace seqkern::cuda::softmax {

inline constexpr int kPlainThreads = 128;

struct PlainArguments {
  const char* source;
  const char* gradient;
  char* result;
  int rows;
  int length;
  int lane_bits;  // A row has 2^lane_bits neighbouring lanes.
  float logit_scale;
  float gain;
  bool log;
  bool inf_as_zero;

  PlainArguments(const SoftmaxCommon& problem, const gpu::SoftmaxExtras& extras, int per_lane)
      : source(static_cast<const char*>(problem.source)),
        gradient(static_cast<const char*>(extras.gradient)),
        result(static_cast<char*>(problem.result)),
        rows(static_cast<int>(problem.geometry.rows)),
        length(static_cast<int>(problem.geometry.length)),
        lane_bits(static_cast<int>(std::bit_width<unsigned>((length - 1) / per_lane))),
        logit_scale(static_cast<float>(problem.logit_scale.value)),
        gain(static_cast<float>(problem.src_scale.value / problem.dst_scale.value)),
        log(problem.log),
        inf_as_zero(extras.inf_as_zero) {}

  SEQKERN_INLINE int rows_at_once() const { return kPlainThreads >> lane_bits; }
};

template <class T>
inline constexpr DType kPlainType = !kIsHalf<T>                  ? DType::kF32
                                    : std::is_same_v<T, Float16> ? DType::kF16
                                                                 : DType::kBF16;

// Returns choose(T{}) for the C++ type of f32, f16 or bf16.
template <class Choose>
auto for_plain_type(DType type, Choose choose) {
  return type == DType::kF32 ? choose(float{}) : type == DType::kF16 ? choose(Float16{}) : choose(BFloat16{});
}

template <int kRows, class Combine>
__device__ __forceinline__ void over_row(float (&values)[kRows], int lane_bits, Combine combine) {
#pragma unroll
  for (int bit = 0; bit < 5; ++bit) {
    if (bit == lane_bits) break;
    for (float& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, 1 << bit));
  }
}

template <int kRows>
__device__ __forceinline__ void sum_over_row(float (&values)[kRows], int lane_bits) {
  over_row(values, lane_bits, [](float a, float b) { return a + b; });
}

// The forward, in place in registers. each(visit) calls visit(row, value) for the thread's values, which have
// the logit scale's sign, or are -inf where there is no element.
template <int kRows, class Each>
__device__ __forceinline__ void normalise(const PlainArguments& arguments, Each each) {
  const LogitScale<float> scale(arguments.logit_scale);
  float peaks[kRows];
  for (float& peak : peaks) peak = -FLT_MAX;
  each([&](int row, float& x) { peaks[row] = fmaxf(peaks[row], x); });
  over_row(peaks, arguments.lane_bits, [](float a, float b) { return fmaxf(a, b); });

  float sums[kRows] = {};
  if (arguments.log) {
    float ones[kRows] = {};  // The terms of the peak and its equals are counted apart.
    each([&](int row, float& x) {
      x -= peaks[row];
      const float term = fast_exp2(x * scale.slope());
      const float one = term == 1;
      ones[row] += one;
      sums[row] += term - one;
    });
    sum_over_row(ones, arguments.lane_bits);
    sum_over_row(sums, arguments.lane_bits);
    for (int row = 0; row < kRows; ++row) {
      sums[row] = normaliser_of(sums[row] + (ones[row] - 1), 1.0F, true, arguments.inf_as_zero);
    }
    each([&](int row, float& x) { x = fmaf(x, scale.size, sums[row]) * arguments.gain; });
  } else {
    each([&](int row, float& x) { sums[row] += x = fast_exp2((x - peaks[row]) * scale.slope()); });
    sum_over_row(sums, arguments.lane_bits);
    for (float& sum : sums) sum = normaliser_of(sum - 1, arguments.gain, false, arguments.inf_as_zero);
    each([&](int row, float& x) { x *= sums[row]; });
  }
}

}  // namespace seqkern::cuda::softmax
