// Stores that go past the caches, and so need not read the lines that they overwrite.
#pragma once

#include "cpu/simd/vector.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace seqkern::cpu::SEQKERN_ISA {

// That of malloc, and so of a NumPy array. The processor joins such pieces into whole lines.
inline constexpr int kStreamAlignment = 16;

// Streaming pays only once a call's tensors are larger than this, and would leave the caches anyway.
inline constexpr int64_t kCacheBytes = 32 << 20;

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

// Writes a vector or more of elements, at any alignment. vector_at(i) gives those from i on.
template <class T, class VectorAt>
SEQKERN_HOST_INLINE void stream_elements(T* target, int64_t count, VectorAt vector_at) {
  int64_t index = -reinterpret_cast<uintptr_t>(target) % kVectorBytes / sizeof(T);
  if (index > 0) store(target, vector_at(0));
  for (; index + kLanes<T> <= count; index += kLanes<T>) stream(target + index, vector_at(index));
  if (index < count) store(target + count - kLanes<T>, vector_at(count - kLanes<T>));
}

// Makes what was streamed visible to other threads before later stores are.
SEQKERN_HOST_INLINE void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace seqkern::cpu::SEQKERN_ISA
