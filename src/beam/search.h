// Prefix beam search. Scores are natural logarithms in f64, whatever the logits' type.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "beam/cutoff.h"
#include "beam/emissions.h"
#include "beam/log_add.h"
#include "beam/scorer.h"

namespace seqkern::beam {

// The paths that were kept of those that emit a prefix and end alike.
struct Paths {
  double sum = kImpossible;
  double best = kImpossible;
  Chains::Chain labels = Chains::kEmpty;  // With the frames at which the best path starts them.
};

struct Prefix {
  static constexpr int kInBlank = 0, kInLabel = 1;

  std::array<Paths, 2> ending;
  double sum;  // Of both.
  // The hashes of its labels, and of all but the last. A prefix that was dropped and found again has the
  // same.
  uint64_t hash, parent_hash;
  int32_t label;  // The last, or the blank.
  Text text;

  Paths all() const {
    const Paths& better = ending[ending[kInLabel].best > ending[kInBlank].best];
    return {sum, better.best, better.labels};
  }

  // Those after which a frame of `next` emits it anew.
  Paths before(int32_t next) const { return next == label ? ending[kInBlank] : all(); }

  bool can_end() const { return text.word_score > kImpossible; }
};

// One item's search so far.
struct Beam {
  Beam(const Scorer& scorer, int64_t blank);

  std::vector<CtcHypothesis> hypotheses(const Scorer& scorer, size_t most) const;

  std::vector<Prefix> prefixes;
  // While none of those can end its word: the last that could, followed by blanks.
  std::optional<Prefix> fallback;
  Chains chains;
  int32_t frames = 0;
  double offset = 0;  // What the frames' best classes add to every score. NaN after a frame without scores.
};

// One thread's way through frames.
class Search {
 public:
  Search(const Backend& backend, const CtcInputs& inputs, const CtcBeamOptions& options,
         const Scorer& scorer);

  void advance(Beam& beam, int64_t item);

 private:
  static constexpr int32_t kNobody = -1;

  // What this frame does to a prefix of the beam.
  struct Continuation {
    double in_label, sum, rank;
    int32_t parent;           // The prefix that becomes this one with its last label, if that counts.
    int32_t next_with_label;  // Another that has such a parent, and the same last label.
    int32_t has_child_with;   // The label at hand, if this prefix with that label is in the beam.
  };

  // A prefix of the beam with one more label.
  struct Extension {
    double rank;
    int32_t source, label;
    TextScore score;
  };

  // A prefix or a label, with a bound on the ranks of its extensions.
  struct Hopeful {
    double ceiling;
    int32_t index;
  };

  void step(Beam& beam);
  void choose_prefixes(Beam& beam, double margin);
  void find_parents(const std::vector<Prefix>& prefixes);
  void continue_prefixes(const std::vector<Prefix>& prefixes);
  void extend_prefixes(const std::vector<Prefix>& prefixes);
  void extend_with(const std::vector<Prefix>& prefixes, int32_t label);
  void keep_the_best(Beam& beam);
  void update_fallback(Beam& beam);
  void drop_old_variants(Beam& beam) const;

  const CtcInputs& inputs_;
  const Scorer& scorer_;
  const LogAdd& log_add_ = LogAdd::instance();
  size_t width_, results_;
  double margin_;
  Emissions emissions_;
  Cutoff cutoff_;
  RecentScores recent_scores_;
  std::vector<int32_t> by_hash_;
  std::vector<int32_t> first_with_label_;
  std::vector<Continuation> continuations_;
  std::vector<Extension> extensions_;
  size_t extension_count_ = 0;
  // By whether the label starts a word. Their ceilings lack the label's own part.
  std::array<std::vector<Hopeful>, 2> sources_;
  std::vector<Hopeful> labels_;
  std::vector<int32_t> chosen_;
  std::vector<Prefix> next_;  // It changes places with the beam's, and then has those of the frame before.
};

}  // namespace seqkern::beam
