// Prefix beam search: how a frame changes a beam.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "beam/beam.h"
#include "beam/cutoff.h"
#include "beam/emissions.h"
#include "beam/log_add.h"
#include "beam/shortlist.h"

namespace seqkern::beam {

// One thread's way through frames.
class Search {
 public:
  Search(const Backend& backend, const CtcInputs& inputs, const CtcBeamOptions& options,
         const Scorer& scorer);

  void advance(Beam& beam, int64_t item);

 private:
  using Prefixes = std::span<const Prefix>;
  static constexpr int32_t kNobody = -1;

  // What this frame has found out about a prefix of the beam.
  struct Standing {
    double rank;
    uint64_t child_labels;  // A bit, modulo 64, for each label that leads on to a Repeat.
  };

  // A prefix whose last label this frame may emit, so that it gains more than a blank.
  struct Repeat {
    int32_t index;
    double sum;
    Paths in_label;
  };

  // A prefix of the beam with one more label.
  struct Extension {
    double rank;
    int32_t source, label;
    TextScore score;
  };

  // A prefix or a label. The rank of an extension is at most the sum of their two ceilings.
  struct Hopeful {
    double ceiling;
    int32_t index;
  };

  void step(Beam& beam);
  void rank_candidates(Beam& beam, double margin);
  void add_up_blanks(Prefixes prefixes);
  void add_up_repeats(Beam& beam);
  void index_by_hash(Prefixes prefixes);
  int32_t find(Prefixes prefixes, uint64_t hash) const;
  void extend_prefixes(Prefixes prefixes);
  void list_labels(int32_t except);
  void list_sources(Prefixes prefixes, bool starts_word, double needed);
  void extend_pairs(Prefixes prefixes, Shortlist<Hopeful>& labels);
  void try_extensions(Prefixes prefixes, std::span<const Hopeful> sources, std::span<const Hopeful> labels);
  Paths start_label(Beam& beam, const Prefix& source, int32_t label) const;
  void keep_the_best(Beam& beam);
  void add_extensions(Beam& beam);
  void update_fallback(Beam& beam, size_t old_count);

  const CtcInputs& inputs_;
  const Scorer& scorer_;
  const LogAdd& log_add_ = LogAdd::instance();
  size_t width_, results_;
  double margin_;
  Emissions emissions_;
  Cutoff cutoff_;
  RecentScores recent_scores_;
  std::vector<int32_t> first_in_bucket_, next_in_bucket_;  // The prefixes by their hashes.
  Shortlist<Standing> standings_;
  std::vector<Repeat> repeats_;
  Shortlist<Extension> extensions_;
  Shortlist<int32_t> repeating_, dropped_;  // Indices of prefixes, rising.
  Shortlist<Hopeful> sources_;
  // These two are by whether a label starts a word.
  std::array<Shortlist<Hopeful>, 2> labels_;
  std::array<double, 2> best_source_{};
};

}  // namespace seqkern::beam
