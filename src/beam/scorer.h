// What the language model and the hotwords add to a text's score, label by label.
//
// A word is scored only when it ends, so a beam ranked by the score alone would favour texts that put off
// ending theirs. It is ranked by an estimate, which charges an unfinished word the best 1-gram that it can
// become, credits an unfinished hotword, and doubts unknown words. No estimate is left in a result.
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
};

// The texts of a beam mostly share their last words, so that few of their n-grams need be looked up.
class RecentScores {
 public:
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
    return text;
  }

  // The estimate after a label is at most ceiling(text, starts_word(label)) + opening(label).
  bool starts_word(int32_t label) const { return openings_[label].starts_word; }
  double opening(int32_t label) const { return openings_[label].estimate; }
  double best_opening() const { return best_opening_; }
  double ceiling(const Text& text, bool starts_word) const {
    const double hotwords = hotwords_.ceiling(text.match);
    if (starts_word) return text.settled + text.word_score + hotwords;
    return text.estimate + hotwords + (text.spelling == Spellings::kEmpty ? best_first_piece_ : 0);
  }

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

  Text text_after(const Text& text, int32_t label, const TextScore& score, Chains& chains,
                  RecentScores& recent) const {
    Text next{score, text.words, text.unknown_words, text.history};
    if (starts_word(label) && text.spelling != Spellings::kEmpty)
      add_word(next, model_->word_at(text.spelling), chains);
    if (next.spelling == Spellings::kEmpty) return next;
    const WordId word = model_->word_at(next.spelling);
    next.word_score = recent.score_of(hash_with(next.history, word), [&] {
      const History history = history_of(next, chains);
      return word_score(model_->ngrams.probability(word, history.span()), word != model_->ngrams.unknown);
    });
    return next;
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

  // It never rises as the word goes on.
  double estimate_of(Spellings::Node spelling) const {
    if (spelling == Spellings::kEmpty) return 0;
    if (spelling == Spellings::kUnknown) return unknown_estimate_;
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
