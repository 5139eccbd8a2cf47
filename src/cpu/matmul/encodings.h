// An encoding is how operands become the words that one instruction multiplies. The comments of the first
// hold for all.
#pragma once

#include "cpu/gemm/microkernel.h"
#include "cpu/simd/integers.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Its base gives accumulate(left words, right words, sums).
template <class Real>
struct Floats : FloatStep {
  using Word = Real;
  using Sum = Real;
  static constexpr int64_t kPack = 1;  // Neighbours along the depth that share a word.

  // Calls body(Stored{}) with the type of an operand's elements.
  template <class Body>
  SEQKERN_HOST_INLINE static void with_type(DType dtype, Body body) {
    if constexpr (std::is_same_v<Real, double>) {
      body(double{});
    } else {
      with_stored_type<Real>(dtype, body);
    }
  }

  // A vector of one line's words, where the depth is contiguous.
  template <class Stored>
  SEQKERN_HOST_INLINE static Vec<Word> along(const Stored* source) {
    return load_as<Real>(source);
  }

  // One word of a vector of lines, where the lines are contiguous.
  template <class Stored>
  SEQKERN_HOST_INLINE static Vec<Word> across(const Stored* source, int64_t /*depth_stride*/) {
    return load_as<Real>(source);
  }

  // Multiplies each number in a line's words by its factor. Integer encodings lack this.
  SEQKERN_HOST_INLINE static Vec<Word> scaled(Vec<Word> words, const Real* factors) {
    return words * load(factors);
  }
};

// Bytes widened to 16 bits, whose products are exact on every instruction set.
struct IntegerPairs {
  using Word = uint32_t;
  using Sum = uint32_t;
  static constexpr int64_t kPack = 2;

  template <class Body>
  SEQKERN_HOST_INLINE static void with_type(DType dtype, Body body) {
    if (dtype == DType::kI8) {
      body(int8_t{});
    } else {
      body(uint8_t{});
    }
  }

  template <class Byte>
  SEQKERN_HOST_INLINE static U32 along(const Byte* source) {
    return load_pairs(source);
  }

  template <class Byte>
  SEQKERN_HOST_INLINE static U32 across(const Byte* source, int64_t depth_stride) {
    return load_pairs(source, source + depth_stride);
  }

  SEQKERN_HOST_INLINE static U32 accumulate(U32 a, U32 b, U32 sums) {
    sums += multiply_pairs(a, b);
#ifdef SEQKERN_SIMD_AVX2
    // GCC would regroup the additions of an unrolled loop, and run out of registers.
    asm("" : "+x"(sums));
#endif
    return sums;
  }
};

// Elements as they are stored, so many to a word.
template <class Stored, class Bits, class Total>
struct Packed {
  using Word = uint32_t;
  using Sum = Total;
  static constexpr int64_t kPack = sizeof(Word) / sizeof(Stored);

  template <class Body>
  SEQKERN_HOST_INLINE static void with_type(DType /*dtype*/, Body body) {
    body(Stored{});
  }

  SEQKERN_HOST_INLINE static U32 along(const Stored* source) {
    return bits_as<U32>(load(reinterpret_cast<const Bits*>(source)));
  }

  SEQKERN_HOST_INLINE static U32 across(const Stored* source, int64_t depth_stride) {
    U32 words{};
    unroll<kPack>([&](int part) {
      words |= load_widened(reinterpret_cast<const Bits*>(source + part * depth_stride))
               << part * static_cast<int>(32 / kPack);
    });
    return words;
  }
};

using IntegerQuads = Packed<uint8_t, uint8_t, uint32_t>;

#ifdef SEQKERN_SIMD_BF16
struct BFloat16Pairs : Packed<BFloat16, uint16_t, float>, FloatStep {
  SEQKERN_HOST_INLINE static U32 scaled(U32 words, const float* factors) {
    const auto* numbers = reinterpret_cast<const BFloat16*>(&words);
    return pair_neighbours(load_as<float>(numbers) * load(factors),
                           load_as<float>(numbers + kLanes<float>) * load(factors + kLanes<float>));
  }
};
#endif

}  // namespace seqkern::cpu::SEQKERN_ISA
