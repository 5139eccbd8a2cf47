#include "beam/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace seqkern::beam {
namespace {

constexpr int kInLabel = Prefix::kInLabel;
constexpr int kFramesBetweenVariantChecks = 32;

// Only the model and the hotwords let a text overtake another, so the margin follows what one word can do.
double default_margin(const CtcBeamOptions& options, const Scorer& scorer) {
  constexpr double kLeast = 7;  // A thousandth of the probability.
  if (!options.lm || !options.prune) return -kImpossible;
  return std::max(kLeast, scorer.greatest_setback()) *
         std::max(1.0, *options.prune / *CtcBeamOptions{}.prune);
}

uint64_t bit_of(int32_t label) { return uint64_t{1} << (label & 63); }

}  // namespace

Search::Search(const Backend& backend, const CtcInputs& inputs, const CtcBeamOptions& options,
               const Scorer& scorer)
    : inputs_(inputs),
      scorer_(scorer),
      width_(std::min<int64_t>(options.beam, INT32_MAX)),
      results_(options.best),
      margin_(options.margin.value_or(default_margin(options, scorer))),
      emissions_(backend, inputs, options.prune.value_or(-kImpossible), options.normalize),
      cutoff_(width_, results_) {}

void Search::advance(Beam& beam, int64_t item) {
  for (int64_t frame = 0, frames = inputs_.frames_of(item); frame < frames; ++frame) {
    beam.offset += emissions_.read(frame, item);
    if (std::isnan(beam.offset)) return;
    step(beam);
    const bool is_pruned = beam.prefixes.size() == width_ || margin_ < -kImpossible;
    if (++beam.frames % kFramesBetweenVariantChecks == 0 && is_pruned) beam.drop_old_variants(results_);
    beam.collect_chains();
  }
}

void Search::step(Beam& beam) {
  // Most frames of a trained model are surely blank, which changes no rank.
  if (emissions_.best_score() == kImpossible && emissions_.blank() == 0) {
    for (Prefix& prefix : beam.prefixes) prefix.add_blank(0);
    return;
  }
  rank_candidates(beam, margin_);
  // The model or a hotword forbids all that pruning has left.
  if (cutoff_.is_empty()) [[unlikely]] {
    emissions_.stop_pruning();
    rank_candidates(beam, -kImpossible);
  }
  keep_the_best(beam);
}

// No prefix changes before keep_the_best, so this may be done again.
void Search::rank_candidates(Beam& beam, double margin) {
  cutoff_.clear(margin);
  add_up_blanks(beam.prefixes);
  add_up_repeats(beam);
  cutoff_.offer(standings_, [](const Standing& standing) { return standing.rank; });
  cutoff_.raise();
  extensions_.clear();
  extend_prefixes(beam.prefixes);
  if (!extensions_.empty()) cutoff_.raise();
}

void Search::add_up_blanks(Prefixes prefixes) {
  const double blank = emissions_.blank();
  std::array best{kImpossible, kImpossible};
  standings_.assign(prefixes.size(), [&](int32_t index, const auto& add_if) {
    const Prefix& prefix = prefixes[index];
    for (const bool starts_word : {false, true})
      best[starts_word] = std::max(best[starts_word], prefix.ceiling(starts_word));
    add_if(true, prefix.sum + blank + prefix.text.estimate, uint64_t{0});
  });
  best_source_ = best;
}

void Search::add_up_repeats(Beam& beam) {
  const Prefixes prefixes = beam.prefixes;
  repeating_.assign(prefixes.size(), [&](int32_t index, const auto& add_if) {
    add_if(emissions_.score(prefixes[index].label) > kImpossible, index);
  });
  repeats_.resize(repeating_.size());
  if (repeats_.empty()) return;

  index_by_hash(prefixes);
  for (size_t place = 0; place < repeats_.size(); ++place) {
    auto& [index, sum, in_label] = repeats_[place];
    index = repeating_[place];
    const Prefix& prefix = prefixes[index];
    const double score = emissions_.score(prefix.label);
    in_label = prefix.ending[kInLabel].after(score);
    if (const int32_t parent = find(prefixes, prefix.parent_hash); parent != kNobody) {
      standings_[parent].child_labels |= bit_of(prefix.label);
      const Paths anew = prefixes[parent].before(prefix.label).after(score);
      const double both = log_add_(in_label.sum, anew.sum);
      if (anew.best > in_label.best) in_label = start_label(beam, prefixes[parent], prefix.label);
      in_label.sum = both;
    }
    sum = log_add_(in_label.sum, prefix.sum + emissions_.blank());
    standings_[index].rank = sum + prefix.text.estimate;
  }
}

void Search::index_by_hash(Prefixes prefixes) {
  first_in_bucket_.assign(std::bit_ceil(4 * prefixes.size()), kNobody);
  next_in_bucket_.resize(prefixes.size());
  const size_t mask = first_in_bucket_.size() - 1;
  for (int32_t index = 0; index < std::ssize(prefixes); ++index)
    next_in_bucket_[index] = std::exchange(first_in_bucket_[prefixes[index].hash & mask], index);
}

int32_t Search::find(Prefixes prefixes, uint64_t hash) const {
  int32_t index = first_in_bucket_[hash & (first_in_bucket_.size() - 1)];
  while (index != kNobody && prefixes[index].hash != hash) index = next_in_bucket_[index];
  return index;
}

void Search::extend_prefixes(Prefixes prefixes) {
  if (emissions_.best_score() == kImpossible) return;

  // A label that beats the blank goes first, as the cutoff is far too low without it.
  int32_t first = kNobody;
  if (emissions_.best_score() > emissions_.blank()) {
    first = emissions_.labels_from(emissions_.best_score()).front();
    const Hopeful label{emissions_.best_score() + scorer_.opening(first), first};
    list_sources(prefixes, scorer_.starts_word(first), cutoff_.value() - label.ceiling);
    try_extensions(prefixes, sources_, {&label, 1});
    cutoff_.raise();
  }

  list_labels(first);
  for (const bool starts_word : {true, false}) {
    Shortlist<Hopeful>& labels = labels_[starts_word];
    if (labels.empty()) continue;
    list_sources(prefixes, starts_word,
                 cutoff_.value() - std::ranges::max(labels, {}, &Hopeful::ceiling).ceiling);
    extend_pairs(prefixes, labels);
  }
}

void Search::list_labels(int32_t except) {
  const std::array needed{cutoff_.value() - best_source_[false], cutoff_.value() - best_source_[true]};
  const double best = std::max(best_source_[false], best_source_[true] + scorer_.best_opening());
  const auto labels = emissions_.labels_from(best < -kImpossible ? cutoff_.value() - best : kImpossible);
  labels_[true].clear();
  labels_[true].append(labels.size(), [&](const auto& add_opening_if) {
    labels_[false].assign(labels.size(), [&](int32_t place, const auto& add_other_if) {
      const int32_t label = labels[place];
      const bool starts_word = scorer_.starts_word(label);
      const double ceiling = emissions_.score(label) + scorer_.opening(label);
      const bool passes = (ceiling > needed[starts_word]) & (label != except);
      add_opening_if(passes & starts_word, ceiling, label);
      add_other_if(passes & !starts_word, ceiling, label);
    });
  });
}

void Search::list_sources(Prefixes prefixes, bool starts_word, double needed) {
  sources_.assign(prefixes.size(), [&](int32_t index, const auto& add_if) {
    const double ceiling = prefixes[index].ceiling(starts_word);
    add_if(ceiling > needed, ceiling, index);
  });
}

// Only the shorter list is sorted. What is too low for one of its members is too low for the later ones, so
// the longer list soon shrinks.
void Search::extend_pairs(Prefixes prefixes, Shortlist<Hopeful>& labels) {
  const bool by_source = sources_.size() < labels.size();
  Shortlist<Hopeful>& few = by_source ? sources_ : labels;
  Shortlist<Hopeful>& many = by_source ? labels : sources_;
  std::ranges::sort(few, std::greater{}, &Hopeful::ceiling);
  for (const Hopeful& one : few) {
    cutoff_.raise_lazily();
    many.keep_if(
        [needed = cutoff_.value() - one.ceiling](const Hopeful& other) { return other.ceiling > needed; });
    if (many.empty()) break;
    by_source ? try_extensions(prefixes, {&one, 1}, many) : try_extensions(prefixes, many, {&one, 1});
  }
}

void Search::try_extensions(Prefixes prefixes, std::span<const Hopeful> sources,
                            std::span<const Hopeful> labels) {
  const size_t old_count = extensions_.size();
  extensions_.append(sources.size() * labels.size(), [&, cutoff = cutoff_.value()](const auto& add_if) {
    for (const Hopeful& source : sources) {
      const Prefix& prefix = prefixes[source.index];
      const uint64_t child_labels = standings_[source.index].child_labels;
      for (const Hopeful& hopeful : labels) {
        const int32_t label = hopeful.index;
        const bool is_in_beam =
            (child_labels & bit_of(label)) && find(prefixes, hash_with(prefix.hash, label)) != kNobody;
        if (is_in_beam) continue;
        const TextScore text = scorer_.score_after(prefix.text, label);
        const double rank = prefix.before(label).sum + emissions_.score(label) + text.estimate;
        add_if(rank > cutoff, rank, source.index, label, text);
      }
    }
  });
  cutoff_.offer(std::span(extensions_).subspan(old_count), [](const Extension& each) { return each.rank; });
}

inline Paths Search::start_label(Beam& beam, const Prefix& source, int32_t label) const {
  Paths paths = source.before(label).after(emissions_.score(label));
  paths.labels = beam.chains.append(paths.labels, label, beam.frames);
  return paths;
}

// The prefixes stay where they are, as most frames change few of them.
void Search::keep_the_best(Beam& beam) {
  std::vector<Prefix>& prefixes = beam.prefixes;
  const size_t old_count = prefixes.size();
  dropped_.assign(old_count, [&](int32_t index, const auto& add_if) {
    add_if(!cutoff_.take_place(standings_[index].rank), index);
  });
  add_extensions(beam);
  const double blank = emissions_.blank();  // Before the fallback stops the pruning.
  update_fallback(beam, old_count);
  for (Prefix& prefix : std::span(prefixes).first(old_count)) prefix.add_blank(blank);
  for (const auto& [index, sum, in_label] : repeats_) {
    prefixes[index].ending[kInLabel] = in_label;
    prefixes[index].sum = sum;
  }
  for (size_t place = dropped_.size(); place-- > 0;) {
    prefixes[dropped_[place]] = prefixes.back();
    prefixes.pop_back();
  }
}

void Search::add_extensions(Beam& beam) {
  extensions_.keep_if([&](const Extension& extension) { return cutoff_.take_place(extension.rank); });
  std::vector<Prefix>& prefixes = beam.prefixes;
  for (const auto& [rank, source, label, score] : extensions_) {
    const Paths paths = start_label(beam, prefixes[source], label);
    Prefix& prefix = prefixes.emplace_back(prefixes[source]);
    prefix.ending = {Paths{}, paths};
    prefix.sum = paths.sum;
    prefix.parent_hash = std::exchange(prefix.hash, hash_with(prefix.hash, label));
    prefix.label = label;
    scorer_.add_label(prefix.text, label, score, beam.chains, recent_scores_);
  }
  for (Prefix& prefix : std::span(prefixes).last(extensions_.size()))
    scorer_.look_up_word(prefix.text, beam.chains, recent_scores_);
}

// A recording may stop within a word that the model forbids, which must not cost all the words before it.
void Search::update_fallback(Beam& beam, size_t old_count) {
  const Prefixes prefixes = beam.prefixes;
  for (auto index = static_cast<int32_t>(prefixes.size()); index-- > 0;) {
    if (prefixes[index].can_end() && !std::ranges::binary_search(dropped_, index)) [[likely]] {
      beam.fallback.reset();
      return;
    }
  }
  if (!beam.fallback) {
    beam.fallback = std::ranges::max(prefixes.first(old_count), {}, [&](const Prefix& prefix) {
      return prefix.can_end() ? prefix.sum + scorer_.final_score(prefix.text, beam.chains) : kImpossible;
    });
  }
  emissions_.stop_pruning();
  beam.fallback->add_blank(emissions_.blank());
}

}  // namespace seqkern::beam
