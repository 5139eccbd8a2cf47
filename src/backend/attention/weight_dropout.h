// Which attention weights dropout keeps, for host and CUDA code alike. docs/operators.md defines the stream.
//
// One Philox block serves 16 neighbouring keys of a query. Each of its 16-bit halves holds one binary place
// of all 16 draws, so comparing them with the rate takes one operation a place, and gives a word of bits.
#pragma once

#include <cstdint>

#include "core/philox.h"

namespace seqkern {

// Make it where the kernel runs: a Dropout's numbers may live on the device.
struct WeightDropout {
  static constexpr int kKeysPerBlock = 16;

  DropoutNumbers numbers;
  uint32_t rate;  // In 65,536ths. A weight is kept when its draw is no less.

  SEQKERN_INLINE explicit WeightDropout(const Dropout& dropout)
      : numbers(dropout), rate(numbers.valid() ? rounded(numbers.p) : 0) {}

  SEQKERN_INLINE bool valid() const { return numbers.valid(); }
  SEQKERN_INLINE bool active() const { return numbers.active(); }

  SEQKERN_INLINE double kept_scale() const { return rate < kOne ? double{kOne} / (kOne - rate) : 0; }

  // Bit n says whether the weight at an index + n is kept, for n below 16; the other bits are zero. The index
  // is a multiple of 16, given as two halves. Word is uint32_t, or a vector of them.
  template <class Word, class WideMultiply = ScalarWideMultiply>
  SEQKERN_INLINE Word kept_bits(Word index_low, Word index_high, WideMultiply multiply = {}) const {
    Word kept = ~Word{};
    if (rate % 256 != 0) kept = compare_byte(kept, rate, index_low + 1U, index_high, multiply);
    return compare_byte(kept, rate >> 8, index_low, index_high, multiply) & (rate < kOne ? 0xFFFFU : 0U);
  }

  SEQKERN_INLINE uint32_t kept_bits(uint64_t index) const {
    return kept_bits(static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32));
  }

  SEQKERN_INLINE bool keeps(uint64_t index) const {
    return (kept_bits(index - index % kKeysPerBlock) >> index % kKeysPerBlock & 1) != 0;
  }

 private:
  static constexpr uint32_t kOne = 65536;
  static constexpr int kRounds = 7;  // The fewest with which Philox passes BigCrush.

  // A usual rate is rounded to 256ths, which spares the draws their low byte.
  SEQKERN_INLINE static uint32_t rounded(float p) {
    if (p >= 0x1p-5F && p <= 1 - 0x1p-5F) return (static_cast<uint32_t>(p * 512) + 1) / 2 * 256;
    const uint32_t nearest = (static_cast<uint32_t>(p * (2 * kOne)) + 1) / 2;
    return nearest == 0 && p > 0 ? 1 : nearest == kOne && p < 1 ? kOne - 1 : nearest;
  }

  // `kept` is the outcome of the lower places, which stands where these are equal.
  template <class Word, class WideMultiply>
  SEQKERN_INLINE Word compare_byte(Word kept, uint32_t byte, Word index_low, Word index_high,
                                   WideMultiply multiply) const {
    const PhiloxBlock<Word> block = numbers.block<kRounds>(index_low, index_high, multiply);
    for (int place = 0; place < 8; ++place) {
      const Word drawn = block.word[place / 2] >> (place % 2 * 16);
      const uint32_t is_zero = (byte >> place & 1) - 1;
      kept = (drawn & kept) | ((drawn | kept) & is_zero);
    }
    return kept;
  }
};

}  // namespace seqkern
