// Stores that go past the caches, and so need not read the lines that they overwrite.
#pragma once

#include "cpu/simd/vector.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace seqkern::cpu::SEQKERN_ISA {

// That of malloc, and so of a NumPy array. The processor joins such pieces into whole lines.
inline constexpr int kStreamAlignment = 16;

template <class T>
SEQKERN_HOST_INLINE void stream(T* target, Vec<T> vector) {
#ifdef __x86_64__
#ifdef SEQKERN_SIMD_AVX512
  // A whole line at once is faster still.
  if (reinterpret_cast<uintptr_t>(target) % kVectorBytes == 0)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(target), bits_as<__m512i>(vector));
#endif
  const auto words = bits_as<Vec<long long>>(vector);
  unroll<kVectorBytes / 16>([&](int piece) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target) + piece,
                     __m128i{words[2 * piece], words[2 * piece + 1]});
  });
#else
  store(target, vector);
#endif
}

// Makes what was streamed visible to other threads before later stores are.
SEQKERN_HOST_INLINE void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace seqkern::cpu::SEQKERN_ISA
