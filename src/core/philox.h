// Philox-4x32 (Salmon et al., SC 2011), and softmax's dropout on top of it.
#pragma once

#include <cstdint>

#include "core/inline.h"
#include "seqkern/dropout.h"

namespace seqkern {

// Word is uint32_t, or a vector of them for as many generators side by side.
template <class Word>
struct PhiloxBlock {
  Word word[4];
};

template <class Word>
struct WideProduct {
  Word high;
  Word low;
};

struct ScalarWideMultiply {
  SEQKERN_INLINE WideProduct<uint32_t> operator()(uint32_t a, uint32_t b) const {
    const uint64_t product = uint64_t{a} * b;
    return {static_cast<uint32_t>(product >> 32), static_cast<uint32_t>(product)};
  }
};

template <class Word, int kRounds = 10, class WideMultiply = ScalarWideMultiply>
SEQKERN_INLINE PhiloxBlock<Word> philox(PhiloxBlock<Word> block, uint64_t key, WideMultiply multiply = {}) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kRounds; ++round) {
    const WideProduct<Word> first = multiply(block.word[0], 0xD2511F53U);
    const WideProduct<Word> second = multiply(block.word[2], 0xCD9E8D57U);
    block = {{second.high ^ block.word[1] ^ key_low, second.low, first.high ^ block.word[3] ^ key_high,
              first.low}};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return block;
}

// A Dropout with its numbers fetched. Make it where the kernel runs: they may live on the device.
struct DropoutNumbers {
  uint64_t seed;
  uint64_t offset;
  float p;

  SEQKERN_INLINE explicit DropoutNumbers(const Dropout& dropout)
      : seed(fetch(dropout.seed)), offset(fetch(dropout.offset)), p(fetch(dropout.p)) {}

  // Only a p on a device can be invalid here. The result must then be NaN.
  SEQKERN_INLINE bool valid() const { return p >= 0 && p <= 1; }

  SEQKERN_INLINE bool active() const { return p != 0; }

  template <int kRounds, class Word, class WideMultiply>
  SEQKERN_INLINE PhiloxBlock<Word> block(Word index_low, Word index_high, WideMultiply multiply) const {
    const Word offset_low = Word{} + static_cast<uint32_t>(offset);
    const Word offset_high = Word{} + static_cast<uint32_t>(offset >> 32);
    return philox<Word, kRounds>({{offset_low, offset_high, index_low, index_high}}, seed, multiply);
  }

 private:
  template <class T>
  SEQKERN_INLINE static T fetch(const Scalar<T>& scalar) {
    return scalar.address ? *scalar.address : scalar.value;
  }
};

// oneDNN's rule, which spends a word on each element.
struct DropoutRule : DropoutNumbers {
  uint32_t threshold;  // An element is kept when its word is greater, or if p is 0.

  SEQKERN_INLINE explicit DropoutRule(const Dropout& dropout)
      : DropoutNumbers(dropout), threshold(valid() ? static_cast<uint32_t>(double{p} * 4294967295.0) : 0) {}

  SEQKERN_INLINE double kept_scale() const { return p < 1 ? 1 / (1 - double{p}) : 0; }

  // The words of the four elements from an index on, which is a multiple of 4 given as two halves.
  template <class Word, class WideMultiply = ScalarWideMultiply>
  SEQKERN_INLINE PhiloxBlock<Word> words(Word index_low, Word index_high, WideMultiply multiply = {}) const {
    return block<10>(index_low, index_high, multiply);
  }

  SEQKERN_INLINE bool keeps(uint64_t index) const {
    const auto drawn = words(static_cast<uint32_t>(index) & ~3U, static_cast<uint32_t>(index >> 32));
    return !active() || drawn.word[index % 4] > threshold;
  }
};

}  // namespace seqkern
