// Vector exp2 and tanh. Both pass NaN on.
#pragma once

#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class T>
inline constexpr T kLog2E = static_cast<T>(1.4426950408889634074);

enum class Accuracy {
  kFull,
  kBFloat16  // 1e-4 relative: a twentieth of the error of rounding the result to bf16.
};

// For x <= 64, -inf and NaN. In generic.h it would not see the instruction set's own max.
template <class V>
SEQKERN_HOST_INLINE PowerOfTwo<V> split_power(V x) {
  using T = Element<V>;
  constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  constexpr T kBias = sizeof(T) == 4 ? 127 : 1023;
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits. An exponent
  // field of zero is the number zero, so that is what everything at or below -kBias gives.
  constexpr T kRounder = static_cast<T>(int64_t{3} << (kMantissaBits - 1)) + kBias;
  x = max(splat(-kBias), x);
  const V rounded = x + kRounder;
  using Bits = decltype(x < 0);
  return {bits_as<V>(bits_as<Bits>(rounded) << kMantissaBits), x - (rounded - kRounder)};
}

// (2^r - 1) / r for r in [-1/2, 1/2]. The f32 forms are minimax fits; f64 takes the Taylor series.
template <Accuracy kAccuracy, class V>
SEQKERN_HOST_INLINE V exp2_slope(V r) {
  const auto horner = [r]<class T, int kCount>(const T(&highest_first)[kCount]) {
    V sum = splat(highest_first[0]);
    unroll<kCount - 1>([&](int term) { sum = multiply_add(sum, r, splat(highest_first[term + 1])); });
    return sum;
  };
  if constexpr (sizeof(Element<V>) == 8) {
    struct Series {
      double terms[13];
    };
    constexpr Series kTaylor = [] {
      Series series{};
      double term = 1;
      for (int power = 1; power <= 13; ++power) series.terms[13 - power] = term /= kLog2E<double> * power;
      return series;
    }();
    return horner(kTaylor.terms);
  } else if constexpr (kAccuracy == Accuracy::kBFloat16) {
    return horner({0.0550089329F, 0.242210954F, 0.693282902F});
  } else {
    return horner({0.00133335381F, 0.00966624543F, 0.0555050038F, 0.240223512F, 0.693147123F});
  }
}

// 2^x for x <= 64, within 3e-7 relative in f32. It is exactly 1 at 0, and exactly 0 at -inf.
template <Accuracy kAccuracy = Accuracy::kFull, class V>
SEQKERN_HOST_INLINE V exp2(V x) {
  const auto [whole, fraction] = split_power(x);
  return scale_by(multiply_add(exp2_slope<kAccuracy>(fraction), fraction, splat(Element<V>{1})), whole);
}

// tanh(x), given y = 2 log2(e) x so that callers can fold that factor into their own. The error is relative
// near zero too (1e-6 in f32), as it must be when a large cap multiplies the result.
template <class V>
SEQKERN_HOST_INLINE V tanh_base2(V y) {
  using T = Element<V>;
  const auto [whole, fraction] = split_power(min(splat(T{64}), y));
  const V power = scale_by(splat(T{1}), whole);
  const V exp_minus_one = multiply_add(exp2_slope<Accuracy::kFull>(fraction) * fraction, power, power - 1);
  return exp_minus_one / (exp_minus_one + 2);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
