// A logarithm of a probability in fixed point, so wide that any sum of an item's logits keeps its fraction.
// opencl/ctc/fixed_log.cl has the same for floats.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/inline.h"

namespace seqkern {

template <class Real>
struct FixedLog {
  static constexpr int kFractionBits = sizeof(Real) == 4 ? 30 : 60;
  // Before the point there is room for 2^30 differences of any two Reals.
  static constexpr int kWords = sizeof(Real) == 4 ? 3 : 18;

  uint64_t words[kWords];  // In two's complement, the lowest first.

  // Stands for -inf.
  SEQKERN_INLINE static FixedLog never() {
    FixedLog result{};
    result.words[kWords - 1] = kSign;
    return result;
  }

  // Of -inf or a finite number.
  SEQKERN_INLINE static FixedLog of(double value) {
    if (value == -HUGE_VAL) return never();
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(bits));
    const uint64_t mantissa = (bits << 11 | kSign) >> 11;
    int shift = static_cast<int>(bits >> 52 & 0x7FF) - 1075 + kFractionBits;
    FixedLog magnitude{};
    for (uint64_t& word : magnitude.words) {
      if (shift > -64 && shift < 64) word = shift < 0 ? mantissa >> -shift : mantissa << shift;
      shift -= 64;
    }
    return value < 0 ? FixedLog{} - magnitude : magnitude;
  }

  SEQKERN_INLINE bool is_never() const { return words[kWords - 1] == kSign; }

  SEQKERN_INLINE double rounded() const {
    if (is_never()) return -HUGE_VAL;
    const bool is_negative = words[kWords - 1] >= kSign;
    const FixedLog magnitude = is_negative ? FixedLog{} - *this : *this;
    double value = 0;
    for (int index = kWords - 1; index >= 0; --index) {
      value = value * 0x1p64 + static_cast<double>(magnitude.words[index]) / (uint64_t{1} << kFractionBits);
    }
    return is_negative ? -value : value;
  }

  SEQKERN_INLINE FixedLog operator+(const FixedLog& other) const { return add(other, false); }
  SEQKERN_INLINE FixedLog operator-(const FixedLog& other) const { return add(other, true); }

  // Adds the other's probability to its own, or else becomes the other if that is greater. Returns the
  // other's share of the result.
  SEQKERN_INLINE double join(const FixedLog& other, bool sums) {
    if (other.is_never()) return 0;
    const double lead = is_never() ? HUGE_VAL : (other - *this).rounded();
    if (lead > 0) *this = other;
    if (!sums || fabs(lead) > kFractionBits) return lead > 0 ? 1 : 0;
    const double ratio = exp(-fabs(lead));
    *this = *this + of(log1p(ratio));
    return (lead > 0 ? 1 : ratio) / (1 + ratio);
  }

 private:
  static constexpr uint64_t kSign = uint64_t{1} << 63;

  SEQKERN_INLINE FixedLog add(const FixedLog& other, bool negates_other) const {
    if (is_never() || other.is_never()) return never();
    FixedLog sum{};
    bool carry = negates_other;
    for (int index = 0; index < kWords; ++index) {
      sum.words[index] = words[index] + (negates_other ? ~other.words[index] : other.words[index]) + carry;
      carry = carry ? sum.words[index] <= words[index] : sum.words[index] < words[index];
    }
    return sum;
  }
};

}  // namespace seqkern
