#include "beam/arpa.h"

#include <charconv>
#include <limits>
#include <random>

#include "beam/vocabulary.h"

namespace seqkern::beam {
namespace {

// Web 1T, the largest of the well-known collections, has 14 million words and 3.8 billion n-grams.
constexpr uint64_t kMaxWords = 50'000'000;
constexpr uint64_t kMaxNgrams = 10'000'000'000;
constexpr size_t kMaxWordText = size_t{1} << 30;

// IRSTLM's rounding can leave a certain word's logarithm just above 0.
constexpr double kRoundingSlack = 0.01;

// What SRILM writes for a probability of 0.
constexpr double kLog10OfNever = -99;

// What KenLM gives the unknown word of a model that has none.
constexpr Weights kMissingUnknown{-100, 0};

// So that no file can be made to collide in the hash tables.
uint64_t random_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device() | 1;
}

// NaN for anything else.
double number_in(std::string_view field) {
  // Nearly all look like -1.2345678, and this gives them the same value as from_chars does, in half the time.
  static constexpr double kPowersOfTen[] = {1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8};
  if (field.size() > 3 && field.size() <= 11 && field[0] == '-' && field[2] == '.') {
    constexpr uint64_t kOnes = 0x0101010101010101;
    const size_t decimals = field.size() - 3;
    const auto units = static_cast<unsigned>(field[1] - '0');
    uint64_t digits = (eight_bytes_at(&field[3]) ^ kOnes * '0') << (64 - 8 * decimals);
    if (units < 10 && (((digits + kOnes * (0x80 - 10)) | digits) & kOnes * 0x80) == 0) {
      // Joins neighbours: into pairs, fours and all eight.
      digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
      digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
      const auto fraction = static_cast<uint32_t>(digits * 10000 + (digits >> 32));
      return -(units * kPowersOfTen[decimals] + fraction) / kPowersOfTen[decimals];
    }
  }
  double value = 0;
  const char* end = field.data() + field.size();
  const auto result = std::from_chars(field.data() + field.starts_with('+'), end, value);
  return result.ec == std::errc{} && result.ptr == end ? value : std::numeric_limits<double>::quiet_NaN();
}

bool is_start(std::string_view word) { return word == "<s>" || word == "<S>"; }
bool is_end(std::string_view word) { return word == "</s>" || word == "</S>"; }

std::string with_number(std::string before, size_t number, const char* after) {
  return before.append(std::to_string(number)).append(after);
}

class ArpaReader {
 public:
  explicit ArpaReader(ArpaLines& lines) : lines_(lines), vocabulary_(random_seed()) {
    ngrams_.seed = random_seed();
  }

  Ngrams read(const std::function<void(std::vector<Word>&)>& take_words) {
    find_data();
    read_counts();
    read_unigrams(take_words);
    for (int order = 2; order < ngrams_.order; ++order) ngrams_.middle.push_back(read_table<Weights>(order));
    if (ngrams_.order > 1) ngrams_.longest = read_table<float>(ngrams_.order);
    expect_heading("\\end\\");
    if (lines_.advance()) lines_.fail("it is ", in_quotes(lines_.text()), ", expected nothing after \\end\\");
    return std::move(ngrams_);
  }

 private:
  void find_data() {
    for (bool has_line = lines_.advance(); has_line; has_line = lines_.skip()) {
      const std::string_view first = lines_.next_field();
      if (lines_.text() == "\\data\\") return;
      if (first == "iARPA" || first == "qARPA") {
        lines_.fail("this is IRSTLM's ", first, " format, expected ARPA, as compile-lm --text=yes writes it");
      }
    }
    lines_.fail_at(std::max<int64_t>(lines_.number(), 1),
                   "the file ends, expected \\data\\ and an ARPA model");
  }

  void advance() {
    if (!lines_.advance()) lines_.fail("the file ends, expected more up to \\end\\: it is cut short");
  }

  // From lines such as "ngram 2=314", with spaces anywhere.
  void read_counts() {
    uint64_t total = 0;
    for (advance(); counts_.empty() || !lines_.is_heading(); advance()) {
      const std::string start = with_number("ngram", counts_.size() + 1, "=");
      std::string text;
      for (auto field = lines_.next_field(); !field.empty(); field = lines_.next_field()) text += field;
      uint64_t count = 0;
      const char* end = text.data() + text.size();
      const auto result = std::from_chars(text.data() + std::min(start.size(), text.size()), end, count);
      if (!text.starts_with(start) || result.ec == std::errc::invalid_argument || result.ptr != end) {
        lines_.fail("it is ", in_quotes(lines_.text()), ", expected 'ngram ", counts_.size() + 1,
                    "=' and a count");
      }
      if (counts_.size() == kMaxOrder)
        lines_.fail("the order is above ", kMaxOrder, ", expected at most that");
      if (result.ec != std::errc{} || count > (counts_.empty() ? kMaxWords : kMaxNgrams - total)) {
        lines_.fail("it is ", in_quotes(lines_.text()), ", expected at most ", kMaxWords, " words and ",
                    kMaxNgrams, " n-grams in all");
      }
      total += counts_.emplace_back(count);
    }
    ngrams_.order = static_cast<int>(counts_.size());
  }

  void expect_heading(std::string_view heading) const {
    if (lines_.text() != heading) lines_.fail("it is ", in_quotes(lines_.text()), ", expected ", heading);
  }

  // Calls read_entry() on each line of a section, and stops at the next heading.
  template <class ReadEntry>
  void read_section(int order, const ReadEntry& read_entry) {
    const std::string heading = with_number("\\", order, "-grams:");
    const uint64_t claimed = counts_[order - 1];
    if (claimed == 0 && lines_.text() != heading) return;
    expect_heading(heading);
    uint64_t count = 0;
    for (advance(); !lines_.is_heading(); advance()) {
      if (++count > claimed) lines_.fail("there are more ", order, "-grams, expected the header's ", claimed);
      read_entry();
    }
    if (count < claimed)
      lines_.fail("the ", order, "-grams end after ", count, ", expected the header's ", claimed);
  }

  [[noreturn]] void fail_entry(int order) const {
    lines_.fail("it is ", in_quotes(lines_.text()), ", expected a log-probability of at most 0, ", order,
                order == 1 ? " word" : " words", " and perhaps a back-off");
  }

  // Calls take_word(text) for each of the line's words.
  template <class TakeWord>
  Weights read_entry(int order, const TakeWord& take_word) {
    const double probability = number_in(lines_.next_field());
    if (!(probability <= kRoundingSlack)) fail_entry(order);
    std::string_view word;
    for (int position = 0; position < order; ++position) {
      word = lines_.next_field();
      if (word.empty()) fail_entry(order);
      take_word(word);
    }
    double backoff = 0;
    if (const std::string_view field = lines_.next_field(); !field.empty()) {
      backoff = number_in(field);
      if (!(backoff <= std::numeric_limits<float>::max()) || !lines_.next_field().empty()) fail_entry(order);
    }
    // No text has <s> after a word, or a word after </s>.
    if ((probability <= kLog10OfNever && !is_start(word)) || (backoff <= kLog10OfNever && !is_end(word)))
      ngrams_.forbids_words = true;
    return {static_cast<float>(std::min(probability, 0.0)), static_cast<float>(backoff)};
  }

  void read_unigrams(const std::function<void(std::vector<Word>&)>& take_words) {
    std::string all_text;
    std::vector<uint8_t> sizes;  // 0 for a word that cannot be spelled.
    static_assert(kMaxWordBytes <= UINT8_MAX);
    std::optional<WordId> unknown;
    const auto take_word = [&](std::string_view word) {
      if (!vocabulary_.add(word)) lines_.fail("the word ", in_quotes(word), " is there twice, expected once");
      std::optional<WordId>* mark = is_start(word)                       ? &ngrams_.sentence_start
                                    : is_end(word)                       ? &ngrams_.sentence_end
                                    : word == "<unk>" || word == "<UNK>" ? &unknown
                                                                         : nullptr;
      if (mark && !*mark) *mark = sizes.size();
      if (mark || word.size() > kMaxWordBytes) word = {};
      sizes.push_back(word.size());
      all_text += word;
      if (all_text.size() > kMaxWordText)
        lines_.fail("the words take more than 1 GiB, expected at most that");
    };
    read_section(1, [&] { ngrams_.unigrams.push_back(read_entry(1, take_word)); });
    ngrams_.unknown = unknown.value_or(sizes.size());
    if (!unknown) ngrams_.unigrams.push_back(kMissingUnknown);

    std::vector<Word> words;
    words.reserve(sizes.size());
    const char* text = all_text.data();
    for (WordId id = 0; id < sizes.size(); text += sizes[id++]) {
      if (sizes[id] > 0) words.push_back({{text, sizes[id]}, id, ngrams_.unigrams[id].probability});
    }
    take_words(words);
  }

  template <class Stored>
  NgramTable<Stored> read_table(int order) {
    NgramTable<Stored> table(counts_[order - 1]);
    // An entry's line is its position plus an offset, which blank lines change: (first position, offset).
    std::vector<std::pair<int64_t, int64_t>> offsets;
    int64_t position = 0;
    const auto refuse = [&](std::optional<size_t> repeated) {
      if (!repeated) return;
      while (offsets.back().first > static_cast<int64_t>(*repeated)) offsets.pop_back();
      lines_.fail_at(offsets.back().second + *repeated, "this ", order,
                     "-gram is there twice, expected once");
    };

    // Entries wait in a batch, so that the cache misses of their words overlap.
    constexpr size_t kBatch = 32;
    std::array<Weights, kBatch> weights{};
    std::array<int64_t, kBatch> line_numbers{};
    std::vector<Vocabulary::Query> queries(kBatch * order);
    size_t waiting = 0;
    const auto add_batch = [&] {
      for (size_t entry = 0; entry < waiting; ++entry, ++position) {
        const int64_t line = line_numbers[entry];
        if (offsets.empty() || offsets.back().second != line - position)
          offsets.emplace_back(position, line - position);
        NgramKey key = ngrams_.empty_key();
        for (int word = order - 1; word >= 0; --word)
          key = key.preceded_by(id_of(queries[entry * order + word], line));
        if constexpr (std::is_same_v<Stored, float>) {
          refuse(table.add(key, weights[entry].probability));
        } else {
          refuse(table.add(key, weights[entry]));
        }
      }
      waiting = 0;
    };
    read_section(order, [&] {
      Vocabulary::Query* query = &queries[waiting * order];
      weights[waiting] =
          read_entry(order, [&](std::string_view word) { vocabulary_.start_query(word, *query++); });
      line_numbers[waiting] = lines_.number();
      if (++waiting == kBatch) add_batch();
    });
    add_batch();
    refuse(table.finish());
    return table;
  }

  WordId id_of(const Vocabulary::Query& word, int64_t line) const {
    const WordId id = vocabulary_.find(word);
    if (id != Vocabulary::kAbsent) [[likely]]
      return id;
    if (word.shown() == "<unk>") return ngrams_.unknown;
    lines_.fail_at(line, "it has the word ", in_quotes(word.shown()), ", expected one of the 1-grams");
  }

  ArpaLines& lines_;
  Vocabulary vocabulary_;
  std::vector<uint64_t> counts_;
  Ngrams ngrams_;
};

}  // namespace

Ngrams read_arpa(ArpaLines& lines, const std::function<void(std::vector<Word>&)>& take_words) {
  return ArpaReader(lines).read(take_words);
}

}  // namespace seqkern::beam
