// What the language model and the hotwords add to a text's score, label by label.
//
// A word is scored only when it ends, so a beam ranked by the score alone would favour texts that put off
// ending theirs. It is ranked by an estimate, which charges an unfinished word the best 1-gram that it can
// become, credits an unfinished hotword, and doubts unknown words. Once a text is in the beam, its word is
// looked up, and costs no more than ending it there would. No estimate is left in a result.
#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "beam/chains.h"
#include "beam/emissions.h"
#include "beam/hotwords.h"
#include "beam/language_model.h"

namespace seqkern::beam {

struct TextScore {
  double settled = 0;   // Of the words and hotwords that are finished, less the doubt of each unknown word.
  double estimate = 0;  // With those that are not.
  Spellings::Node spelling = Spellings::kEmpty;
  Hotwords::Match match = Hotwords::kNone;
};

struct Text : TextScore {
  Chains::Chain words = Chains::kEmpty;
  uint32_t unknown_words = 0;
  uint64_t history = 0;   // A hash of those that the model can see.
  double word_score = 0;  // For ending the word here.
  // By whether a label starts a word: the estimate after it is at most this plus the label's opening.
  std::array<double, 2> ceiling{};
};

// The texts of a beam mostly share their last words, so that few of their n-grams need be looked up.
class RecentScores {
 public:
  bool has(uint64_t ngram) const { return entries_[ngram % entries_.size()].ngram == ngram; }

  template <class LookUp>
  double score_of(uint64_t ngram, const LookUp& look_up) {
    Entry& entry = entries_[ngram % entries_.size()];
    if (entry.ngram != ngram) entry = {ngram, look_up()};
    return entry.score;
  }

 private:
  struct Entry {
    uint64_t ngram = 0;
    double score = 0;
  };

  std::array<Entry, 1024> entries_;
};

class Scorer {
 public:
  // It refers to the options, which have been checked.
  Scorer(const CtcBeamOptions& options, int64_t classes)
      : options_(options),
        model_(options.lm ? &options.lm->contents() : nullptr),
        hotwords_(options.hotwords, classes),
        openings_(classes) {
    if (!model_) return;
    best_opening_ = best_first_piece_ = kImpossible;
    if (model_->pools_unknown_words)
      doubt_ = std::max(0.0, weighted(kLog10OfUnknownWords) - options.unknown_penalty);
    unknown_estimate_ = word_score(model_->ngrams.unigrams[model_->ngrams.unknown].probability, false);
    for (int64_t label = 0; label < classes; ++label) {
      const Token& token = model_->tokens[label];
      const Spellings::Node spelling = model_->spellings.followed_by(Spellings::kEmpty, token.text);
      if (token.starts_word) openings_[label] = {true, spelling, estimate_of(spelling)};
      double& best = token.starts_word ? best_opening_ : best_first_piece_;
      best = std::max(best, estimate_of(spelling));
    }
  }

  Text empty_text(Chains& chains) const {
    Text text;
    if (model_ && model_->ngrams.sentence_start) add_word(text, *model_->ngrams.sentence_start, chains);
    set_ceilings(text);
    return text;
  }

  bool starts_word(int32_t label) const { return openings_[label].starts_word; }
  double opening(int32_t label) const { return openings_[label].estimate; }
  double best_opening() const { return best_opening_; }

  TextScore score_after(const Text& text, int32_t label) const {
    TextScore next = text;
    double unfinished = 0;
    if (starts_word(label)) {
      next.settled += text.word_score;
      next.spelling = openings_[label].spelling;
      unfinished = opening(label);
    } else if (model_) {
      next.spelling = model_->spellings.followed_by(text.spelling, model_->tokens[label].text);
      unfinished = estimate_of(next.spelling);
    }
    if (!hotwords_.empty()) {
      next.match = hotwords_.followed_by(text.match, label);
      next.settled += hotwords_.bonus(next.match);
      unfinished += hotwords_.credit(next.match);
    }
    next.estimate = next.settled + unfinished;
    return next;
  }

  // A text grows in two steps, so that the cache misses of many can overlap. This one asks for its n-grams.
  void add_label(Text& text, int32_t label, const TextScore& score, Chains& chains,
                 const RecentScores& recent) const {
    if (starts_word(label) && text.spelling != Spellings::kEmpty)
      add_word(text, model_->word_at(text.spelling), chains);
    static_cast<TextScore&>(text) = score;
    if (text.spelling == Spellings::kEmpty) return;
    const WordId word = model_->word_at(text.spelling);
    if (!recent.has(hash_with(text.history, word)))
      model_->ngrams.prefetch(word, history_of(text, chains).span());
  }

  void look_up_word(Text& text, const Chains& chains, RecentScores& recent) const {
    text.word_score = text.spelling == Spellings::kEmpty ? 0 : word_score_of(text, chains, recent);
    set_ceilings(text);
    text.estimate = std::max(text.estimate, text.settled + text.word_score + hotwords_.credit(text.match));
  }

  // If the sentence ends here.
  double final_score(const Text& text, const Chains& chains) const {
    if (!model_) return text.settled;
    History history;
    double score = text.settled + text.word_score + doubt_ * text.unknown_words;
    if (text.spelling != Spellings::kEmpty) {
      const WordId word = model_->word_at(text.spelling);
      if (word == model_->ngrams.unknown) score += doubt_;
      if (model_->ngrams.order > 1) history.words[history.size++] = word;
    }
    add_earlier_words(history, text, chains);
    const std::optional<WordId> end = model_->ngrams.sentence_end;
    return score + (end ? weighted(model_->ngrams.probability(*end, history.span())) : 0);
  }

  // About the most that a text can lose to another at one word: an unknown one or one of ten million, and a
  // hotword. A bonus that is too high can lift the other text as far as one too low can sink this one.
  double greatest_setback() const {
    if (model_->ngrams.forbids_words && options_.lm_weight > 0) return -kImpossible;
    const double word = -std::min(word_score(-kLog10OfUnknownWords, true), unknown_estimate_);
    return word + 2 * std::max(0.0, options_.word_bonus - CtcBeamOptions{}.word_bonus) +
           hotwords_.greatest_sway();
  }

  // Equal for texts to which any further labels add the same.
  static uint64_t future_of(const Text& text) {
    return hash_with(text.history, uint64_t{text.spelling} << 32 | text.match);
  }

 private:
  // Where <unk> has the probability of all unknown words together, a misspelling would outrank most real
  // words. So it is ranked as one of ten million, as IRSTLM counts them.
  static constexpr double kLog10OfUnknownWords = 7;

  // The word that a class starts, if it does.
  struct Opening {
    bool starts_word = false;
    Spellings::Node spelling = Spellings::kEmpty;
    double estimate = 0;
  };

  struct History {
    std::array<WordId, kMaxOrder> words;  // The latest first.
    int size = 0;

    std::span<const WordId> span() const { return {words.data(), static_cast<size_t>(size)}; }
  };

  History history_of(const Text& text, const Chains& chains) const {
    History history;
    add_earlier_words(history, text, chains);
    return history;
  }

  void add_earlier_words(History& history, const Text& text, const Chains& chains) const {
    for (Chains::Chain chain = text.words; chain != Chains::kEmpty && history.size < model_->ngrams.order - 1;
         chain = chains[chain].before) {
      history.words[history.size++] = chains[chain].value;
    }
  }

  void set_ceilings(Text& text) const {
    const double hotwords = hotwords_.ceiling(text.match);
    text.ceiling = {text.estimate + hotwords + (text.spelling == Spellings::kEmpty ? best_first_piece_ : 0),
                    text.settled + text.word_score + hotwords};
  }

  double word_score_of(const Text& text, const Chains& chains, RecentScores& recent) const {
    const WordId word = model_->word_at(text.spelling);
    return recent.score_of(hash_with(text.history, word), [&] {
      const History history = history_of(text, chains);
      return word_score(model_->ngrams.probability(word, history.span()), word != model_->ngrams.unknown);
    });
  }

  // A weight of 0 turns the model off, even where it has -inf.
  double weighted(double log10) const {
    return options_.lm_weight > 0 ? options_.lm_weight * std::numbers::ln10 * log10 : 0;
  }

  double word_score(double log10, bool is_known) const {
    return weighted(log10) + options_.word_bonus - (is_known ? 0 : options_.unknown_penalty + doubt_);
  }

  void add_word(Text& text, WordId word, Chains& chains) const {
    text.words = chains.append(text.words, word);
    text.unknown_words += word == model_->ngrams.unknown;
    const History history = history_of(text, chains);
    text.history = std::accumulate(history.span().begin(), history.span().end(), uint64_t{0}, hash_with);
  }

  // It never rises as the word goes on. The unknown spelling's probability is 0, which saves a branch that
  // would be mispredicted.
  double estimate_of(Spellings::Node spelling) const {
    if (spelling == Spellings::kEmpty) return 0;
    if (options_.lm_weight == 0 && spelling == Spellings::kUnknown) return unknown_estimate_;
    return std::max(unknown_estimate_, word_score(model_->spellings.best_probability(spelling), true));
  }

  const CtcBeamOptions& options_;
  const LanguageModel* model_;
  Hotwords hotwords_;
  std::vector<Opening> openings_;
  double doubt_ = 0;
  double unknown_estimate_ = 0;
  double best_opening_ = 0, best_first_piece_ = 0;
};

}  // namespace seqkern::beam
