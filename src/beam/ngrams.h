// A back-off model over numbered words. Its logarithms are to base 10, as in the file.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "beam/ngram_table.h"

namespace seqkern::beam {

// Models of words stop near 6, and those of letters near 20.
inline constexpr int kMaxOrder = 64;

struct Weights {
  float probability;
  float backoff;
};

struct Ngrams {
  int order = 0;
  uint64_t seed = 0;                        // Of the keys.
  std::vector<Weights> unigrams;            // By word.
  std::vector<NgramTable<Weights>> middle;  // From the 2-grams on.
  NgramTable<float> longest;                // Unused at order 1.
  WordId unknown = 0;
  std::optional<WordId> sentence_start, sentence_end;
  bool forbids_words = false;  // After some history a word or the end has no chance, as in a grammar.

  NgramKey empty_key() const { return {seed, 0}; }

  // Brings near what `probability` will read.
  [[gnu::always_inline]] void prefetch(WordId word, std::span<const WordId> history) const {
    __builtin_prefetch(&unigrams[word]);
    NgramKey key = empty_key().preceded_by(word);
    for (size_t used = 0; used < history.size(); ++used) {
      key = key.preceded_by(history[used]);
      used < middle.size() ? middle[used].prefetch(key) : longest.prefetch(key);
    }
  }

  // `history` has the latest word first, and fewer words than the order. A pruned model may have an n-gram
  // without its shorter ones, so none is taken to be absent because another is.
  double probability(WordId word, std::span<const WordId> history) const {
    std::array<NgramKey, kMaxOrder> with_word, without;  // By the number of words of the history.
    with_word[0] = empty_key().preceded_by(word);
    without[0] = empty_key();
    for (size_t used = 0; used < history.size(); ++used) {
      with_word[used + 1] = with_word[used].preceded_by(history[used]);
      without[used + 1] = without[used].preceded_by(history[used]);
    }
    double backoff = 0;
    for (size_t used = history.size(); used > 0; --used) {
      if (used > middle.size()) {
        if (const float* found = longest.find(with_word[used])) return *found;
      } else if (const Weights* found = middle[used - 1].find(with_word[used])) {
        return backoff + found->probability;
      }
      const Weights* context = used == 1 ? &unigrams[history[0]] : middle[used - 2].find(without[used]);
      if (context) backoff += context->backoff;
    }
    return backoff + unigrams[word].probability;
  }
};

}  // namespace seqkern::beam
