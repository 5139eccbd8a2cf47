#include "beam/language_model.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <numbers>
#include <system_error>
#include <unordered_set>

namespace seqkern {
namespace beam {
namespace {

// SentencePiece's U+2581.
constexpr std::string_view kWordStart = "\xe2\x96\x81";

// A language has about this many. A model with fewer words is one of commands, digits or the like.
constexpr ptrdiff_t kCommonWords = 1000;

Token token_of(std::string_view text, std::string_view word_delimiter) {
  if (text == word_delimiter) return {"", true};
  const bool starts_word = text.starts_with(kWordStart);
  return {std::string(text.substr(starts_word ? kWordStart.size() : 0)), starts_word};
}

class Speller {
 public:
  explicit Speller(const std::vector<Token>& tokens) {
    for (const Token& token : tokens) {
      (token.starts_word ? first_pieces_ : pieces_).insert(token.text);
      longest_ = std::max(longest_, token.text.size());
    }
  }

  bool can_spell(std::string_view word) const {
    std::array<bool, kMaxWordBytes + 1> is_reached{true};
    for (size_t start = 0; start < word.size(); ++start) {
      for (size_t size = 1; is_reached[start] && size <= std::min(longest_, word.size() - start); ++size) {
        const std::string_view piece = word.substr(start, size);
        is_reached[start + size] |= pieces_.contains(piece) || (start == 0 && first_pieces_.contains(piece));
      }
    }
    return is_reached[word.size()];
  }

 private:
  std::unordered_set<std::string_view> first_pieces_, pieces_;
  size_t longest_ = 0;
};

// Refuses tokens that spell almost no words, and gives a warning for those that miss most. Only the likeliest
// words count, since any large model has a tail of numbers and foreign names.
std::string check_spelling(std::vector<Word>& words, const std::vector<Token>& tokens,
                           std::string_view name) {
  kModelCheck.value(!words.empty(), name, " has no words, expected some besides <s>, </s> and <unk>");
  const auto count = std::min(std::ssize(words), kCommonWords);
  std::ranges::partial_sort(words, words.begin() + count, std::greater{}, &Word::probability);
  const Speller speller(tokens);
  const auto is_spelled = [&](const Word& word) { return speller.can_spell(word.text); };
  const auto spelled = std::count_if(words.begin(), words.begin() + count, is_spelled);
  if (2 * spelled >= count) return "";
  std::string finding = "the tokens spell " + std::to_string(spelled) + " of the " + std::to_string(count) +
                        " likeliest words of " + std::string(name) + ", and not " +
                        in_quotes(std::ranges::find_if_not(words, is_spelled)->text) +
                        ", expected tokens in the model's letter case and script";
  kModelCheck.value(20 * spelled >= count, finding);
  return finding;
}

}  // namespace

LanguageModel::LanguageModel(ArpaLines& lines, std::span<const std::string> texts,
                             std::string_view word_delimiter) {
  for (const std::string& text : texts) tokens.push_back(token_of(text, word_delimiter));
  float rarest = 0;
  ngrams = read_arpa(lines, [&](std::vector<Word>& words) {
    warning = check_spelling(words, tokens, lines.name());
    if (std::ssize(words) >= kCommonWords)
      rarest = std::ranges::min(words, {}, &Word::probability).probability;
    spellings = Spellings(words);
  });
  pools_unknown_words = ngrams.unigrams[ngrams.unknown].probability > rarest;
  if (warning.empty() && std::ranges::none_of(tokens, &Token::starts_word)) {
    warning = "no token is the word_delimiter, " + in_quotes(word_delimiter) + ", or starts with " +
              std::string(kWordStart) + ", so every text will be scored as one word";
  }
}

}  // namespace beam

namespace {

ByteSource bytes_of(const std::string& path) {
  const auto cause = [] { return std::generic_category().message(errno); };
  std::FILE* opened = std::fopen(path.c_str(), "rbe");
  if (!opened) beam::kModelCheck.fail<ValueError>("cannot open ", path, ": ", cause());
  const std::shared_ptr<std::FILE> file(opened,
                                        [](std::FILE* done) { static_cast<void>(std::fclose(done)); });
  return [file, cause](char* buffer, size_t size) {
    const size_t count = std::fread(buffer, 1, size, file.get());
    if (std::ferror(file.get())) throw ValueError(cause());
    return count;
  };
}

}  // namespace

NgramModel::NgramModel(const std::string& path, std::span<const std::string> tokens,
                       std::string_view word_delimiter)
    : NgramModel(bytes_of(path), path, tokens, word_delimiter) {}

NgramModel::NgramModel(const ByteSource& source, std::string_view name, std::span<const std::string> tokens,
                       std::string_view word_delimiter) {
  beam::ArpaLines lines(source, name);
  contents_ = std::make_shared<beam::LanguageModel>(lines, tokens, word_delimiter);
}

int NgramModel::order() const { return contents_->ngrams.order; }

const std::string& NgramModel::warning() const { return contents_->warning; }

std::vector<double> NgramModel::log_probabilities(std::span<const std::string> words) const {
  const beam::Ngrams& ngrams = contents_->ngrams;
  std::vector<beam::WordId> history;
  std::vector<double> found;
  const auto remember = [&](beam::WordId word) {
    history.insert(history.begin(), word);
    if (std::ssize(history) == ngrams.order) history.pop_back();
  };
  const auto score = [&](beam::WordId word) {
    return std::numbers::ln10 * ngrams.probability(word, history);
  };
  if (ngrams.sentence_start) remember(*ngrams.sentence_start);
  for (const std::string& text : words) {
    const beam::WordId word =
        contents_->word_at(contents_->spellings.followed_by(beam::Spellings::kEmpty, text));
    found.push_back(score(word));
    remember(word);
  }
  found.push_back(ngrams.sentence_end ? score(*ngrams.sentence_end) : 0);
  return found;
}

}  // namespace seqkern
