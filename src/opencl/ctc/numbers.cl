// Two ways past the limits of a float that need no double.

// A sum and its rounding error.
INLINE float2 two_sum(float a, float b) {
  const float sum = a + b;
  const float from_b = sum - a;
  return (float2)(sum, (a - (sum - from_b)) + (b - from_b));
}

// A *wide* number is the sum of two floats, of which the first is its nearest float.
INLINE float2 wide_sum(float2 a, float2 b) {
  const float2 high = two_sum(a.x, b.x);
  const float low = high.y + (a.y + b.y);
  const float nearest = high.x + low;
  return isfinite(high.x) ? (float2)(nearest, low - (nearest - high.x)) : (float2)(high.x, 0);
}

INLINE bool wide_greater(float2 a, float2 b) { return a.x > b.x || (a.x == b.x && a.y > b.y); }

// A *scaled* number is the bits of a mantissa, and an exponent. cuda/ctc/scaled.cuh derives the limits.
typedef int2 Scaled;

#define ZERO_EXPONENT (-1000000000)
#define SCALED_ONE ((Scaled)(0x3F800000, 0))
#define SCALED_ZERO ((Scaled)(0x3F800000, ZERO_EXPONENT))

INLINE float mantissa(Scaled value) { return as_float(value.x); }
INLINE bool is_zero(Scaled value) { return value.y < ZERO_EXPONENT / 5 * 4; }
INLINE float shifted(int bits, int shift) { return as_float(bits + max(shift, -100) * (1 << 23)); }

INLINE Scaled plus(Scaled a, Scaled b) {
  const int exponent = max(a.y, b.y);
  return (Scaled)(as_int(shifted(a.x, a.y - exponent) + shifted(b.x, b.y - exponent)), exponent);
}

INLINE Scaled times(Scaled a, Scaled b) {
  return (Scaled)(as_int(mantissa(a) * mantissa(b)), max(a.y + b.y, ZERO_EXPONENT));
}

INLINE Scaled normalised(Scaled value) {
  return (Scaled)((value.x & 0x007FFFFF) | 0x3F800000, value.y + (value.x >> 23) - 127);
}

// exp(logit - reference), for a reference that is no less than the logit. NaN gives zero.
INLINE Scaled scaled_exp(float logit, float reference) {
  const float2 log2_e = (float2)(1.44269502f, 1.92596299e-8f);
  const float2 difference = two_sum(logit, -reference);
  if (!(difference.x > ZERO_EXPONENT / 2 * 1.25f)) return SCALED_ZERO;
  const float whole = rint(difference.x * log2_e.x);
  const float rest =
      fma(difference.x, log2_e.x, -whole) + (difference.x * log2_e.y + difference.y * log2_e.x);
  const float carry = rint(rest);
  return (Scaled)(as_int(exp2(rest - carry)), (int)whole + (int)carry);
}
