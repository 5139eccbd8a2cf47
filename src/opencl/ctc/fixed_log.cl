// A logarithm of a probability in fixed point, as in backend/fixed_log.h.

#define FRACTION_BITS 30
#define SIGN_BIT (1UL << 63)

typedef struct {
  ulong low, middle, high;
} FixedLog;

#define FIXED_ZERO ((FixedLog){0, 0, 0})
#define NEVER ((FixedLog){0, 0, SIGN_BIT})

INLINE bool is_never(FixedLog value) { return value.high == SIGN_BIT; }

INLINE FixedLog fixed_sum(FixedLog a, FixedLog b) {
  const ulong low = a.low + b.low;
  const bool carry = low < a.low;
  const ulong middle = a.middle + b.middle + carry;
  const FixedLog sum = {low, middle, a.high + b.high + (carry ? middle <= a.middle : middle < a.middle)};
  return is_never(a) || is_never(b) ? NEVER : sum;
}

INLINE FixedLog negated(FixedLog value) {
  const FixedLog result = {-value.low, ~value.middle + (value.low == 0),
                           ~value.high + ((value.low | value.middle) == 0)};
  return result;
}

INLINE ulong shifted_word(ulong word, int shift) {
  return shift <= -64 || shift >= 64 ? 0 : shift < 0 ? word >> -shift : word << shift;
}

// Of -inf or a finite number.
OUT_OF_LINE FixedLog fixed_log(float value) {
  const ulong digits = (as_uint(value) & 0x007FFFFF) | 0x00800000;
  const int shift = (as_int(value) >> 23 & 0xFF) - 150 + FRACTION_BITS;
  const FixedLog magnitude = {shifted_word(digits, shift), shifted_word(digits, shift - 64),
                              shifted_word(digits, shift - 128)};
  return value == -INFINITY ? NEVER : value < 0 ? negated(magnitude) : magnitude;
}

INLINE float rounded_log(FixedLog value) {
  const bool is_negative = value.high >= SIGN_BIT;
  const FixedLog magnitude = is_negative ? negated(value) : value;
  const float unit = 1.0f / (1 << FRACTION_BITS);
  const float rounded =
      (magnitude.high * unit * 0x1p64f + magnitude.middle * unit) * 0x1p64f + magnitude.low * unit;
  return is_negative ? -rounded : rounded;
}

// Adds the other's probability to its own, or else becomes the other if that is greater. Returns the other's
// share of the result.
INLINE float join(FixedLog* own, FixedLog other, bool sums) {
  if (is_never(other)) return 0;
  const float lead = is_never(*own) ? INFINITY : rounded_log(fixed_sum(other, negated(*own)));
  if (lead > 0) *own = other;
  if (!sums || fabs(lead) > FRACTION_BITS) return lead > 0;
  const float ratio = exp(-fabs(lead));
  *own = fixed_sum(*own, fixed_log(log1p(ratio)));
  return (lead > 0 ? 1 : ratio) / (1 + ratio);
}
