// The 8-bit types in which keys and values may be stored, as convert.h reads them.
#pragma once

#include "cpu/simd/convert.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct IntegerByte {
  int8_t value;

  SEQKERN_HOST_INLINE operator float() const { return value; }
};

// Reads as a 256th of its value, which is what it is as an f16. That spares each load a product.
struct FloatByte {
  Float8E4M3 number;

  SEQKERN_HOST_INLINE operator float() const { return number / 256; }
};

// What these types' numbers are to be multiplied by, as they are read.
SEQKERN_HOST_INLINE float unit_of_bytes(DType dtype) { return dtype == DType::kF8E4M3 ? 256 : 1; }

// GCC widens a generic vector in several steps.
SEQKERN_HOST_INLINE F32 load_floats(const IntegerByte* source) {
#if defined(SEQKERN_SIMD_AVX512)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
#elif defined(SEQKERN_SIMD_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
#else
  return __builtin_convertvector(bits_as<I32>(load_widened(&source->value)), F32);
#endif
}

using Halves = Vec<uint16_t, kLanes<float>>;

SEQKERN_HOST_INLINE Halves load_sign_extended(const FloatByte* source) {
#if defined(SEQKERN_SIMD_AVX512)
  return bits_as<Halves>(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
#elif defined(SEQKERN_SIMD_AVX2)
  return bits_as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
#else
  Vec<int8_t, kLanes<float>> bytes;
  __builtin_memcpy(&bytes, source, sizeof(bytes));
  return __builtin_convertvector(bytes, Halves);
#endif
}

// By way of f16, like the scalar conversion. The shift leaves a copy of the sign in the exponent's top bit.
// The sum has that copy too, unless a NaN's seven ones carry into it: so the bit ends up set only for NaN.
SEQKERN_HOST_INLINE F32 load_floats(const FloatByte* source) {
  const Halves shifted = load_sign_extended(source) << 7;
  const Halves halves = shifted ^ ((shifted + 0x80) & 0x4000);
  Float16 numbers[kLanes<float>];
  __builtin_memcpy(numbers, &halves, sizeof(numbers));
  return load_floats(numbers);
}

// Calls body(Stored{}) with the C++ type of an 8-bit `dtype`.
template <class Body>
SEQKERN_HOST_INLINE void with_byte_type(DType dtype, Body body) {
  if (dtype == DType::kI8) {
    body(IntegerByte{});
  } else {
    body(FloatByte{});
  }
}

// The same, for any type of keys or values.
template <class Real, class Body>
SEQKERN_HOST_INLINE void with_cache_type(DType dtype, Body body) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kI8 || dtype == DType::kF8E4M3) return with_byte_type(dtype, body);
  }
  with_stored_type<Real>(dtype, body);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
