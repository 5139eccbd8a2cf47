// Products of 8-bit integers, and conversions to and from them. Sums are modulo 2^32.
//
// A pair is a 32-bit word with two 16-bit integers, and a quad one with four bytes. The first is the lowest.
//
//   load_pairs(source)             widens bytes, with neighbours as pairs
//   load_pairs(first, second)      the same, with element i of `first` paired with element i of `second`
//   multiply_pairs(a, b)           the sum of both products of each lane's pairs, as load_pairs gives them
//   add_quad_products(a, b, sums)  adds the four products of each lane's quads; a's bytes are LeftQuadByte,
//                                  and b's are signed. Only AVX-512 and NEON have it.
#pragma once

#include "cpu/simd/shuffle.h"

namespace seqkern::cpu::SEQKERN_ISA {

#if defined(SEQKERN_SIMD_AVX512)

SEQKERN_HOST_INLINE U32 multiply_pairs(U32 a, U32 b) {
  return bits_as<U32>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* source) {
  const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return bits_as<U32>(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* first, const Byte* second) {
  const auto widened = [](const Byte* source) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
    return bits_as<U32>(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
  };
  return (widened(first) & 0xffff) | widened(second) << 16;
}

// Needs VNNI. It is assembly so that the rest of its file can run without.
using LeftQuadByte = uint8_t;
SEQKERN_HOST_INLINE U32 add_quad_products(U32 a, U32 b, U32 sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#elif defined(SEQKERN_SIMD_AVX2)

SEQKERN_HOST_INLINE U32 multiply_pairs(U32 a, U32 b) {
  return bits_as<U32>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 widen_to_pairs(__m128i bytes) {
  return bits_as<U32>(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* source) {
  return widen_to_pairs<Byte>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* first, const Byte* second) {
  return widen_to_pairs<Byte>(_mm_unpacklo_epi8(_mm_loadu_si64(first), _mm_loadu_si64(second)));
}

#else

SEQKERN_HOST_INLINE U32 multiply_pairs(U32 a, U32 b) {
  // The product of a signed byte and any other fits in 16 bits.
  const auto products = bits_as<I32>(bits_as<Vec<uint16_t>>(a) * bits_as<Vec<uint16_t>>(b));
#ifdef SEQKERN_SIMD_NEON
  return bits_as<U32>(vpaddlq_s16(vreinterpretq_s16_s32(products)));
#else
  return bits_as<U32>((products << 16 >> 16) + (products >> 16));
#endif
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* source) {
  Vec<Byte, kLanes<int16_t>> bytes;
  __builtin_memcpy(&bytes, source, sizeof(bytes));
  return bits_as<U32>(__builtin_convertvector(bytes, Vec<int16_t>));
}

template <class Byte>
SEQKERN_HOST_INLINE U32 load_pairs(const Byte* first, const Byte* second) {
  return (load_widened(first) & 0xffff) | load_widened(second) << 16;
}

#ifdef SEQKERN_SIMD_NEON
// Needs the dot product extension. It is assembly so that the rest of its file can run without.
using LeftQuadByte = int8_t;
SEQKERN_HOST_INLINE U32 add_quad_products(U32 a, U32 b, U32 sums) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}
#endif

#endif

// Rounds to nearest even and saturates. NaN becomes 0.
template <class Byte>
SEQKERN_HOST_INLINE void store_saturated(Byte* target, F32 floats) {
  constexpr float kLowest = std::is_signed_v<Byte> ? -128 : 0;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the lowest bits.
  floats = is_nan(floats) ? F32{} : floats;
  const auto words = bits_as<U32>(min(max(floats, splat(kLowest)), splat(kLowest + 255)) + kRounder);
#ifdef SEQKERN_SIMD_AVX2
  const __m256i lowest = _mm256_shuffle_epi8(bits_as<__m256i>(words), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(target,
                  _mm_unpacklo_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256(lowest, 1)));
#else
  store_narrowed(target, words);
#endif
}

}  // namespace seqkern::cpu::SEQKERN_ISA
