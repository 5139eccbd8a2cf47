// The texts that one item's search has kept. Scores are natural logarithms in f64, whatever the logits' type.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "beam/scorer.h"

namespace seqkern::beam {

// The paths that were kept of those that emit a prefix and end alike.
struct Paths {
  double sum = kImpossible;
  double best = kImpossible;
  Chains::Chain labels = Chains::kEmpty;  // With the frames at which the best path starts them.

  Paths after(double score) const { return {sum + score, best + score, labels}; }
};

struct Prefix {
  static constexpr int kInBlank = 0, kInLabel = 1;

  std::array<Paths, 2> ending;
  double sum;  // Of both.
  // The hashes of its labels, and of all but the last. A prefix that is found again has the same.
  uint64_t hash, parent_hash;
  int32_t label;  // The last, or the blank.
  Text text;

  Paths all() const {
    const Paths& better = ending[ending[kInLabel].best > ending[kInBlank].best];
    return {sum, better.best, better.labels};
  }

  // Those after which a frame of `next` emits it anew.
  Paths before(int32_t next) const { return next == label ? ending[kInBlank] : all(); }

  // Keeps only the paths that go on with a blank of that score.
  void add_blank(double score) {
    ending = {all().after(score), Paths{}};
    sum += score;
  }

  // Its rank after a label is at most this, plus the label's score and opening.
  double ceiling(bool starts_word) const { return sum + text.ceiling[starts_word]; }

  bool can_end() const { return text.word_score > kImpossible; }
};

struct Beam {
  Beam(const Scorer& scorer, int64_t blank);

  std::vector<CtcHypothesis> hypotheses(const Scorer& scorer, size_t most) const;

  void drop_old_variants(size_t results);
  void collect_chains();

  std::vector<Prefix> prefixes;
  // While none of those can end its word: the last that could, followed by blanks.
  std::optional<Prefix> fallback;
  Chains chains;
  int32_t frames = 0;
  double offset = 0;  // What the frames' best classes add to every score. NaN after a frame without scores.
};

}  // namespace seqkern::beam
