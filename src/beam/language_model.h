// What an NgramModel holds: the n-grams, and how the classes spell their words.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "beam/ngrams.h"
#include "beam/spellings.h"

namespace seqkern::beam {

struct Token {
  std::string text;  // What it adds to a word.
  bool starts_word;  // It first ends the word before, if there is one.
};

class LanguageModel {
 public:
  LanguageModel(ArpaLines& lines, std::span<const std::string> texts, std::string_view word_delimiter);

  WordId word_at(Spellings::Node node) const {
    const WordId word = spellings.word(node);
    return word == Spellings::kNoWord ? ngrams.unknown : word;
  }

  std::vector<Token> tokens;
  Spellings spellings;
  Ngrams ngrams;
  std::string warning;
  bool pools_unknown_words = false;  // <unk> has the probability of all of them, as IRSTLM and SRILM give it.
};

}  // namespace seqkern::beam
