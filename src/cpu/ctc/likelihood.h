// Vectors of positive numbers as a mantissa and an integer exponent. They have the range of logarithms, but
// keep their precision however small they get, and adding them takes no exp and no log.
#pragma once

#include "cpu/simd/math.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Real>
struct Likelihood {
  using V = Vec<Real>;
  using Exponents = BitsOf<V>;
  using Exponent = Element<Exponents>;

  static constexpr bool kIsFloat = sizeof(Real) == 4;
  static constexpr int kMantissaBits = kIsFloat ? 23 : 52;
  static constexpr Exponent kBias = kIsFloat ? 127 : 1023;
  // Exponents stop here, and this stands for zero. The sum of two does not overflow.
  static constexpr auto kLeast = static_cast<Exponent>(kIsFloat ? -1e9 : -4e18);

  // Up to this far below the top, products with the high part of log(2) are exact.
  static constexpr Real kDeep = kIsFloat ? -22'000 : -1'400'000;

  V mantissa;  // Between 1/2 and 8.
  Exponents exponent;

  // exp(logit - top), for a difference of at least kDeep. It is exactly 1 at the top.
  SEQKERN_HOST_INLINE static Likelihood of(V logit, Real top) {
    // Neither the difference nor its product with log2(e) may be rounded: at logits of 100, that alone would
    // cost the gradient 1e-4.
    constexpr auto kLn2High = static_cast<Real>(kIsFloat ? 0.693359375 : 0.693147180369123816490);
    constexpr auto kLn2Low =
        static_cast<Real>(kIsFloat ? -2.12194440054690583e-4 : 1.90821492927058770002e-10);
    const V below = logit - top;
    const V power = multiply_add(below, splat(kLog2E<Real>), splat(Real{-0.5}));
    const auto exponent = __builtin_convertvector(power > Real{kLeast} ? power : Real{kLeast}, Exponents);
    const V whole = __builtin_convertvector(exponent, V);
    const V rest = multiply_add(whole, splat(-kLn2High), below) +
                   multiply_add(whole, splat(-kLn2Low), lost_from(logit, top));
    return {power_of_two(rest * kLog2E<Real>), exponent};
  }

  // The same for any difference. It is slow only for those that are deep and yet not zero.
  SEQKERN_HOST_INLINE static Likelihood of_any(V logit, Real top) {
    const V below = logit - top;
    const Exponents is_deep = below < kDeep;
    const Exponents is_zero = below < Real{kLeast} / kLog2E<Real>;
    Likelihood result = of(is_deep ? splat(top) : logit, top);
    result.exponent = is_zero ? splat(kLeast) : result.exponent;
    if (!any(is_deep & ~is_zero)) return result;

    constexpr double kLog2ERest = 2.0355273740931033e-17;
    const V lost = lost_from(logit, top);
    V fraction{};
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      if (!is_deep[lane] || is_zero[lane]) continue;
      const double whole = __builtin_rint(below[lane] * kLog2E<double>);
      const double rest = __builtin_fma(below[lane], kLog2E<double>, -whole) +
                          (below[lane] * kLog2ERest + lost[lane] * kLog2E<double>);
      const double carry = __builtin_rint(rest);
      result.exponent[lane] = static_cast<Exponent>(whole) + static_cast<Exponent>(carry);
      fraction[lane] = static_cast<Real>(rest - carry);
    }
    result.mantissa *= power_of_two(fraction);
    return result;
  }

  // The number over 2^reference, which is no less than its own exponent.
  SEQKERN_HOST_INLINE V relative_to(Exponents reference) const {
    return mantissa * bits_as<V>(max(exponent - (reference - kBias), Exponents{}) << kMantissaBits);
  }

  // Adds `other`, and returns its share of the sum.
  SEQKERN_HOST_INLINE V add(const Likelihood& other) {
    const Exponents top = max(exponent, other.exponent);
    const V added = other.relative_to(top);
    *this = {relative_to(top) + added, top};
    return added / mantissa;
  }

  // Its mantissa is in [1, 2).
  SEQKERN_HOST_INLINE Likelihood operator*(const Likelihood& other) const {
    const auto bits = bits_as<Exponents>(mantissa * other.mantissa);
    const Exponents excess = (bits >> kMantissaBits) - kBias;
    return {bits_as<V>((bits & ((Exponent{1} << kMantissaBits) - 1)) | kBias << kMantissaBits),
            max(exponent + other.exponent + excess, splat(kLeast))};
  }

 private:
  // What rounding takes from logit - top.
  SEQKERN_HOST_INLINE static V lost_from(V logit, Real top) {
    const V below = logit - top;
    const V kept_logit = below + top;
    return (logit - kept_logit) + ((kept_logit - below) - top);
  }

  // For a fraction in [-1/2, 1/2].
  SEQKERN_HOST_INLINE static V power_of_two(V fraction) {
    return multiply_add(exp2_slope(fraction), fraction, splat(Real{1}));
  }
};

}  // namespace seqkern::cpu::SEQKERN_ISA
