// The narrow floating types, as storage with scalar conversions. Narrowing rounds half to even.
#pragma once

#include <cstdint>

#include "core/inline.h"

namespace seqkern {

template <class To, class From>
SEQKERN_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  SEQKERN_INLINE explicit BFloat16(float value) {
    const auto word = bits_as<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits = is_nan ? 0x7fc0 : static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  SEQKERN_INLINE operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  SEQKERN_INLINE explicit Float16(float value) {
    const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7fffffff;
    uint32_t half = 0;
    if (magnitude >= bits_as<uint32_t>(65536.0F)) {
      half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < bits_as<uint32_t>(0x1p-14F)) {
      // The last place of 0.5 is worth one subnormal step, so the addition does the rounding.
      half = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5F) - bits_as<uint32_t>(0.5F);
    } else {
      half = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(half | (bits_as<uint32_t>(value) >> 16 & 0x8000));
  }
  SEQKERN_INLINE operator float() const {
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t word = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    if (magnitude < 0x400) word = bits_as<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return bits_as<float>(word | (bits & 0x8000U) << 16);
  }

  // The difference between the two types' exponent biases, in an f32's exponent field.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

// Only ever read. Its fields fit those of an f16, whose exponent's bias is 8 more.
struct Float8E4M3 {
  uint8_t bits;

  SEQKERN_INLINE operator float() const {
    const uint32_t magnitude = bits & 0x7fU;
    const uint32_t half = (bits & 0x80U) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
    return bits_as<Float16>(static_cast<uint16_t>(half)) * 256.0F;
  }
};

}  // namespace seqkern
