// Reads the ARPA format.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "beam/arpa_lines.h"
#include "beam/ngrams.h"

namespace seqkern::beam {

// A word that a text can hold: not <s>, </s> or <unk>.
struct Word {
  std::string_view text;
  WordId id;
  float probability;
};

// Longer words are read, but cannot be spelled. This bounds the memory that a line can claim.
inline constexpr size_t kMaxWordBytes = 255;

// `take_words` is called as soon as the 1-grams are read, so that it can refuse a large file early.
Ngrams read_arpa(ArpaLines& lines, const std::function<void(std::vector<Word>&)>& take_words);

}  // namespace seqkern::beam
