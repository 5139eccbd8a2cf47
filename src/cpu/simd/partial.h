// Copies fewer elements than fill a vector, at any stride, and touches no memory beyond them.
#pragma once

#include "core/integers.h"
#include "cpu/simd/vector.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <class Stored>
using Staged = Stored[kLanes<Stored>];

#ifdef SEQKERN_SIMD_AVX512
SEQKERN_HOST_INLINE __mmask64 first_bytes(int64_t count) {
  return count >= kVectorBytes ? ~__mmask64{0} : (__mmask64{1} << count) - 1;
}
#endif

// Fills `target` with 0 to kLanes<Stored> elements, and then with zeros.
template <class Stored>
SEQKERN_HOST_INLINE void read_partial(const Stored* source, int64_t stride, int64_t count,
                                      Staged<Stored>& target) {
  auto* bytes = reinterpret_cast<uint8_t*>(target);
#if defined(SEQKERN_SIMD_AVX512)
  if (stride == 1) {
    const __mmask64 present = first_bytes(count * int64_t{sizeof(Stored)});
    return store(bytes, bits_as<Vec<uint8_t>>(_mm512_maskz_loadu_epi8(present, source)));
  }
#elif defined(SEQKERN_SIMD_AVX2)
  if (stride == 1 && count * sizeof(Stored) % 4 == 0) {
    const I32 present = I32{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int32_t>(count * sizeof(Stored));
    return store(bytes, bits_as<Vec<uint8_t>>(_mm256_maskload_ps(reinterpret_cast<const float*>(source),
                                                                 bits_as<__m256i>(present))));
  }
#endif
  store(bytes, Vec<uint8_t>{});
  for (int64_t index = 0; index < count; ++index) target[index] = source[index * stride];
}

template <class Stored>
SEQKERN_HOST_INLINE void write_partial(const Staged<Stored>& source, int64_t count, Stored* target,
                                       int64_t stride) {
#ifdef SEQKERN_SIMD_AVX512
  if (stride == 1) {
    return _mm512_mask_storeu_epi8(target, first_bytes(count * int64_t{sizeof(Stored)}),
                                   _mm512_loadu_si512(source));
  }
#endif
  for (int64_t index = 0; index < count; ++index) target[index * stride] = source[index];
}

}  // namespace seqkern::cpu::SEQKERN_ISA
