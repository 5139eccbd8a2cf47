// Vector exp2 and tanh. Both pass NaN on.
#pragma once

#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class T>
inline constexpr T kLog2E = static_cast<T>(1.4426950408889634074);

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
  return {bits_as<V>(bits_as<BitsOf<V>>(rounded) << kMantissaBits), x - (rounded - kRounder)};
}

template <class V, int kCount>
SEQKERN_HOST_INLINE V polynomial(V x, const Element<V> (&highest_first)[kCount]) {
  V sum = splat(highest_first[0]);
  unroll<kCount - 1>([&](int term) { sum = multiply_add(sum, x, splat(highest_first[term + 1])); });
  return sum;
}

// (2^r - 1) / r for r in [-1/2, 1/2]. The f32 form is a minimax fit; f64 takes the Taylor series.
template <class V>
SEQKERN_HOST_INLINE V exp2_slope(V r) {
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
    return polynomial(r, kTaylor.terms);
  } else {
    return polynomial(r, {0.00133335381F, 0.00966624543F, 0.0555050038F, 0.240223512F, 0.693147123F});
  }
}

// 2^x for x <= 64, within 3e-7 relative in f32. It is exactly 1 at 0, and exactly 0 at -inf.
template <class V>
SEQKERN_HOST_INLINE V exp2(V x) {
  const auto [whole, fraction] = split_power(x);
  return scale_by(multiply_add(exp2_slope(fraction), fraction, splat(Element<V>{1})), whole);
}

#ifdef SEQKERN_SIMD_BF16
// 2^x within 1e-4 relative: a twentieth of the error of rounding it to bf16. It is exact at 0 and at -inf.
SEQKERN_HOST_INLINE F32 rough_exp2(F32 x) {
  const F32 fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // vscalefps rounds its exponent down itself.
  return _mm512_scalef_ps(polynomial(fraction, {0.0770677334F, 0.227644239F, 0.695116956F, 1.0F}), x);
}
#endif

// tanh(x), given y = 2 log2(e) x so that callers can fold that factor into their own. The error is relative
// near zero too (1e-6 in f32), as it must be when a large cap multiplies the result.
template <class V>
SEQKERN_HOST_INLINE V tanh_base2(V y) {
  using T = Element<V>;
  const auto [whole, fraction] = split_power(min(splat(T{64}), y));
  const V power = scale_by(splat(T{1}), whole);
  const V exp_minus_one = multiply_add(exp2_slope(fraction) * fraction, power, power - 1);
  return exp_minus_one / (exp_minus_one + 2);
}

// Replaces each vector by its tanh_base2, for arguments that are mostly small, as scores are beside their
// cap. Up to |x| = 0.87 a minimax polynomial is as accurate in f32, for half the work. The vectors share one
// test for larger arguments, but no lane's result depends on another's.
template <class V, int kCount>
SEQKERN_HOST_INLINE void mostly_small_tanh_base2(V (&y)[kCount]) {
  if constexpr (sizeof(Element<V>) == 8) {
    unroll<kCount>([&](int k) { y[k] = tanh_base2(y[k]); });
  } else {
    constexpr float kLargestSquare = 2.5F * 2.5F;
    const auto small_tanh = [](V one) {
      return one * polynomial(one * one, {-3.4281836e-8F, 1.33431217e-6F, -3.17192062e-5F, 0.000665783009F,
                                          -0.0138756447F, 0.346573591F});
    };
    // The bits of squares are in the order of their values, and those of NaN come last.
    U32 largest = bits_as<U32>(y[0] * y[0]);
    unroll<kCount - 1>([&](int k) { largest = max(largest, bits_as<U32>(y[k + 1] * y[k + 1])); });
    if (any(largest > bits_as<uint32_t>(kLargestSquare))) [[unlikely]] {
      unroll<kCount>(
          [&](int k) { y[k] = y[k] * y[k] <= kLargestSquare ? small_tanh(y[k]) : tanh_base2(y[k]); });
    } else {
      unroll<kCount>([&](int k) { y[k] = small_tanh(y[k]); });
    }
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
