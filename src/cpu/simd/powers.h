// The exponentials of a softmax, for kernels that spend most of their time on them.
#pragma once

#include "cpu/simd/math.h"

namespace seqkern::cpu::SEQKERN_ISA {

// exp2(x * slope) for x <= 0, -inf and NaN, with the product fused into the steps that use it.
template <class T>
class Powers {
  using V = Vec<T>;
  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr T kBias = sizeof(T) == 4 ? 127 : 1023;

 public:
  // The slope is positive, and kBias over it is finite.
  explicit Powers(T slope) : slope_(slope), lowest_(-kBias / slope) {}

  SEQKERN_HOST_INLINE V of(V x) const {
    const auto [whole, fraction] = split(x);
    return scale_by(multiply_add(exp2_slope(fraction), fraction, splat(T{1})), whole);
  }

 private:
  SEQKERN_HOST_INLINE PowerOfTwo<V> split(V x) const {
    if constexpr (kVectorBytes == 64 && sizeof(T) == 4) return split_power(x * slope_);  // That is shorter.
    constexpr T kRounder = static_cast<T>(int64_t{3} << (kMantissaBits - 1)) + kBias;    // As in split_power.
    x = max(splat(lowest_), x);
    const V rounded = multiply_add(x, splat(slope_), splat(kRounder));
    return {bits_as<V>(bits_as<BitsOf<V>>(rounded) << kMantissaBits),
            multiply_add(x, splat(slope_), kRounder - rounded)};
  }

  T slope_;
  T lowest_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
