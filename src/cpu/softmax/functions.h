// Vector functions over their whole range. Each passes NaN on, and keeps its relative accuracy near zero.
#pragma once

#include "cpu/simd/math.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class V>
SEQKERN_HOST_INLINE V absolute(V x) {
  return bits_as<V>(bits_as<BitsOf<V>>(x) & ~bits_as<BitsOf<V>>(-V{}));
}

// The magnitude, which is not negative, with the sign of x.
template <class V>
SEQKERN_HOST_INLINE V with_sign_of(V x, V magnitude) {
  return bits_as<V>(bits_as<BitsOf<V>>(magnitude) | (bits_as<BitsOf<V>>(x) & bits_as<BitsOf<V>>(-V{})));
}

template <class V>
SEQKERN_HOST_INLINE V round_to_even(V x) {
  constexpr Element<V> kWhole = sizeof(Element<V>) == 4 ? 0x1p23 : 0x1p52;  // From here on all numbers are.
  const V magnitude = absolute(x);
  return magnitude < kWhole ? with_sign_of(x, magnitude + kWhole - kWhole) : x;
}

template <class V>
SEQKERN_HOST_INLINE V square_root(V x) {
  unroll<kLanes<Element<V>>>([&](int lane) {
    if constexpr (sizeof(Element<V>) == 4) {
      x[lane] = __builtin_sqrtf(x[lane]);
    } else {
      x[lane] = __builtin_sqrt(x[lane]);
    }
  });
  return x;
}

template <class V>
SEQKERN_HOST_INLINE V exponential(V x) {
  using T = Element<V>;
  constexpr T kHalfRange = sizeof(T) == 4 ? 64 : 512;
  const V root = exp2(min(splat(kHalfRange), x * (kLog2E<T> / 2)));
  return root * root;
}

// e^x - 1 for x <= 0.
template <class V>
SEQKERN_HOST_INLINE V exponential_minus_one(V x) {
  const V tanh_of_half = tanh_base2(x * kLog2E<Element<V>>);
  return 2 * tanh_of_half / (1 - tanh_of_half);
}

template <class V>
SEQKERN_HOST_INLINE V logistic(V x) {
  return 1 / (1 + exponential(-x));
}

template <class V>
SEQKERN_HOST_INLINE V hyperbolic_tangent(V x) {
  return tanh_base2(x * (2 * kLog2E<Element<V>>));
}

// With x = 2^k m and m near 1, ln m = 2 atanh(s) for s = (m - 1) / (m + 1), whose series is short.
template <class V>
[[gnu::noinline]] V logarithm(V x) {
  using T = Element<V>;
  using Bits = BitsOf<V>;
  constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  constexpr int kTerms = sizeof(T) == 4 ? 5 : 11;
  const Bits is_tiny = x < T{0x1p-100};  // It may be subnormal.
  const auto bits = bits_as<Bits>(is_tiny ? x * T{0x1p64} : absolute(x));
  const Bits exponent =
      ((bits & ~bits_as<Bits>(-V{})) - bits_as<Bits>(splat(static_cast<T>(0.70710678)))) >> kMantissaBits;
  const auto mantissa = bits_as<V>(bits - (exponent << kMantissaBits));
  const V s = (mantissa - 1) / (mantissa + 1);
  V series{};
  unroll<kTerms>([&](int term) {
    series = multiply_add(series, s * s, splat(T{2} / static_cast<T>(2 * (kTerms - term) - 1)));
  });
  const V found =
      multiply_add(__builtin_convertvector(exponent + (is_tiny & -64), V), splat(1 / kLog2E<T>), series * s);
  const V outside = x == 0 ? splat(-kInfinity<T>) : x < 0 ? splat(kNotANumber<T>) : x;
  return ((x > 0) & (x < kInfinity<T>)) ? found : outside;
}

// ln(1 + x) for finite x.
template <class V>
SEQKERN_HOST_INLINE V logarithm_of_one_plus(V x) {
  const V sum = 1 + x;
  return logarithm(sum) + (sum > 0 ? (x - (sum - 1)) / sum : V{});
}

// ln(1 + e^x)
template <class V>
SEQKERN_HOST_INLINE V soft_plus(V x) {
  return max(V{}, x) + logarithm_of_one_plus(exponential(-absolute(x)));
}

// x^power, with C's results for zero, negative and infinite x.
template <class V>
SEQKERN_HOST_INLINE V raised(V x, Element<V> power) {
  if (power == 0) return V{} + 1;
  const V magnitude = exponential(logarithm(absolute(x)) * power);
  if (round_to_even(splat(power))[0] != power)
    return ((x < 0) & (x > -kInfinity<Element<V>>)) ? splat(kNotANumber<Element<V>>) : magnitude;
  const bool is_odd = round_to_even(splat(power / 2))[0] != power / 2;
  return is_odd ? with_sign_of(x, absolute(magnitude)) : magnitude;
}

// The probability that a unit-normal variable is less than x.
template <class V>
SEQKERN_HOST_INLINE V normal_distribution(V x) {
  if constexpr (sizeof(Element<V>) == 8) {
    unroll<kLanes<double>>([&](int lane) { x[lane] = __builtin_erfc(x[lane] * -0.70710678118654752) / 2; });
    return x;
  } else {
    // The tail over e^(-x^2 / 2) is a smooth function of t. Its Chebyshev interpolant, highest power first:
    constexpr float kFit[] = {0.0286067873F, -0.166599706F, 0.324103117F, -0.237157479F, 0.222962499F,
                              0.0241057072F, 0.105948336F,  0.098216027F, 0.0998146981F};
    const V t = 1 / (1 + 0.25F * absolute(x));
    V sum{};
    for (const float coefficient : kFit) sum = multiply_add(sum, t, splat(coefficient));
    const V tail = sum * t * exponential(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
