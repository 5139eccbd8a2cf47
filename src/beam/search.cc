#include "beam/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>
#include <utility>

namespace seqkern::beam {
namespace {

constexpr int kInLabel = Prefix::kInLabel;

// Variants are looked for this often, and must agree on this many labels: about three words of letters.
constexpr int kFramesBetweenVariantChecks = 32;
constexpr int kLabelsThatVariantsShare = 16;

Paths after(const Paths& paths, double score) {
  return {paths.sum + score, paths.best + score, paths.labels};
}

// These two filter without a branch, which would be mispredicted.
template <class Passes>
std::span<const int32_t> indices_where(size_t count, std::vector<int32_t>& room, const Passes& passes) {
  if (room.size() < count) room.resize(count);
  size_t passed = 0;
  for (size_t index = 0; index < count; ++index) {
    room[passed] = static_cast<int32_t>(index);
    passed += passes(index);
  }
  return {room.data(), passed};
}

template <class T, class Passes>
void keep_if(std::vector<T>& values, const Passes& passes) {
  size_t kept = 0;
  for (const T value : values) {
    values[kept] = value;
    kept += passes(value);
  }
  values.resize(kept);
}

}  // namespace

Beam::Beam(const Scorer& scorer, int64_t blank) {
  prefixes.push_back({{Paths{0, 0}, Paths{}},
                      0,
                      hash_with(0, 0),
                      0,
                      static_cast<int32_t>(blank),
                      scorer.empty_text(chains)});
}

std::vector<CtcHypothesis> Beam::hypotheses(const Scorer& scorer, size_t most) const {
  if (std::isnan(offset)) return {{{}, {}, offset}};
  std::vector<std::pair<double, Chains::Chain>> ranked;
  for (const Prefix& prefix : fallback ? std::span(&*fallback, 1) : std::span(prefixes)) {
    const double score = prefix.sum + scorer.final_score(prefix.text, chains);
    if (score > kImpossible) ranked.emplace_back(score, prefix.all().labels);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [](const auto& entry) { return entry.first; });
  std::vector<CtcHypothesis> found(std::min(most, ranked.size()));
  for (size_t index = 0; index < found.size(); ++index) {
    CtcHypothesis& hypothesis = found[index];
    hypothesis.score = ranked[index].first + offset;
    for (Chains::Chain chain = ranked[index].second; chain != Chains::kEmpty; chain = chains[chain].before) {
      hypothesis.labels.push_back(static_cast<int32_t>(chains[chain].value));
      hypothesis.frames.push_back(chains[chain].frame);
    }
    std::reverse(hypothesis.labels.begin(), hypothesis.labels.end());
    std::reverse(hypothesis.frames.begin(), hypothesis.frames.end());
  }
  return found;
}

Search::Search(const Backend& backend, const CtcInputs& inputs, const CtcBeamOptions& options,
               const Scorer& scorer)
    : inputs_(inputs),
      scorer_(scorer),
      width_(std::min<int64_t>(options.beam, INT32_MAX)),
      results_(options.best),
      margin_(options.margin.value_or(-kImpossible)),
      emissions_(backend, inputs, options.prune.value_or(-kImpossible), options.normalize),
      cutoff_(width_),
      first_with_label_(inputs.classes, kNobody) {}

void Search::advance(Beam& beam, int64_t item) {
  for (int64_t frame = 0, frames = inputs_.frames_of(item); frame < frames; ++frame) {
    beam.offset += emissions_.read(frame, item);
    if (std::isnan(beam.offset)) return;
    step(beam);
    if (++beam.frames % kFramesBetweenVariantChecks == 0 && beam.prefixes.size() == width_)
      drop_old_variants(beam);
    beam.chains.collect([&](const auto& visit) {
      const auto visit_chains_of = [&](Prefix& prefix) {
        for (Paths& paths : prefix.ending) visit(paths.labels);
        visit(prefix.text.words);
      };
      std::ranges::for_each(beam.prefixes, visit_chains_of);
      if (beam.fallback) visit_chains_of(*beam.fallback);
    });
  }
}

void Search::step(Beam& beam) {
  // Most frames of a trained model are surely blank, which changes no rank.
  if (emissions_.best_score() == kImpossible && emissions_.blank() == 0) {
    for (Prefix& prefix : beam.prefixes) prefix.ending = {prefix.all(), Paths{}};
    return;
  }
  choose_prefixes(beam, margin_);
  // The model or a hotword forbids all that pruning has left.
  if (beam.prefixes.empty() && !next_.empty()) [[unlikely]] {
    std::swap(beam.prefixes, next_);
    emissions_.stop_pruning();
    choose_prefixes(beam, -kImpossible);
  }
  update_fallback(beam);
}

void Search::choose_prefixes(Beam& beam, double margin) {
  cutoff_.clear(margin);
  find_parents(beam.prefixes);
  continue_prefixes(beam.prefixes);
  extend_prefixes(beam.prefixes);
  for (const Prefix& prefix : beam.prefixes) first_with_label_[prefix.label] = kNobody;
  keep_the_best(beam);
}

void Search::find_parents(const std::vector<Prefix>& prefixes) {
  continuations_.assign(prefixes.size(), {0, 0, 0, kNobody, kNobody, kNobody});
  const auto children = indices_where(prefixes.size(), chosen_, [&](size_t index) {
    return emissions_.score(prefixes[index].label) > kImpossible;
  });
  if (children.empty()) return;

  // So sparse that a probe seldom takes a second step.
  by_hash_.assign(std::bit_ceil(16 * prefixes.size()), kNobody);
  const auto entry_for = [&, mask = by_hash_.size() - 1](uint64_t hash) -> int32_t& {
    size_t place = hash & mask;
    while (by_hash_[place] != kNobody && prefixes[by_hash_[place]].hash != hash) place = (place + 1) & mask;
    return by_hash_[place];
  };
  for (int32_t index = 0; index < std::ssize(prefixes); ++index) entry_for(prefixes[index].hash) = index;
  for (const int32_t index : children) {
    Continuation& child = continuations_[index];
    child.parent = entry_for(prefixes[index].parent_hash);
    if (child.parent != kNobody)
      child.next_with_label = std::exchange(first_with_label_[prefixes[index].label], index);
  }
}

void Search::continue_prefixes(const std::vector<Prefix>& prefixes) {
  const double blank = emissions_.blank();
  cutoff_.reserve(prefixes.size());
  for (size_t index = 0; index < prefixes.size(); ++index) {
    const Prefix& prefix = prefixes[index];
    Continuation& next = continuations_[index];
    double in_label = prefix.ending[kInLabel].sum;
    if (next.parent != kNobody) in_label = log_add_(in_label, prefixes[next.parent].before(prefix.label).sum);
    next.in_label = in_label + emissions_.score(prefix.label);
    next.sum = log_add_(next.in_label, prefix.sum + blank);
    next.rank = next.sum + prefix.text.estimate;
    cutoff_.offer(next.rank);
  }
}

// Takes the labels from the likeliest down, so that the cutoff soon rules out the rest.
void Search::extend_prefixes(const std::vector<Prefix>& prefixes) {
  extension_count_ = 0;
  if (emissions_.best_score() == kImpossible) return;
  for (std::vector<Hopeful>& sources : sources_) sources.resize(prefixes.size());
  std::array best{kImpossible, kImpossible};
  for (int32_t index = 0; index < std::ssize(prefixes); ++index) {
    for (const bool starts_word : {false, true}) {
      const double ceiling = prefixes[index].sum + scorer_.ceiling(prefixes[index].text, starts_word);
      sources_[starts_word][index] = {ceiling, index};
      best[starts_word] = std::max(best[starts_word], ceiling);
    }
  }
  cutoff_.raise();
  const int32_t first = emissions_.labels_from(emissions_.best_score()).front();
  extend_with(prefixes, first);
  cutoff_.raise();

  const double best_ceiling = std::max(best[false], best[true] + scorer_.best_opening());
  const double least = best_ceiling < -kImpossible ? cutoff_.value() - best_ceiling : kImpossible;
  labels_.clear();
  for (const int32_t label : emissions_.labels_from(least)) {
    labels_.push_back(
        {best[scorer_.starts_word(label)] + emissions_.score(label) + scorer_.opening(label), label});
  }
  keep_if(labels_,
          [&](const Hopeful& label) { return (label.ceiling > cutoff_.value()) & (label.index != first); });
  std::ranges::sort(labels_, std::greater{}, &Hopeful::ceiling);
  for (const auto [ceiling, label] : labels_) {
    cutoff_.raise(/*lazily=*/true);
    if (ceiling <= cutoff_.value()) break;
    // What is too low for this label is too low for the later ones.
    const double needed = cutoff_.value() - emissions_.score(label) - scorer_.opening(label);
    keep_if(sources_[scorer_.starts_word(label)],
            [&](const Hopeful& source) { return source.ceiling > needed; });
    extend_with(prefixes, label);
  }
}

void Search::extend_with(const std::vector<Prefix>& prefixes, int32_t label) {
  for (int32_t child = first_with_label_[label]; child != kNobody;
       child = continuations_[child].next_with_label) {
    continuations_[continuations_[child].parent].has_child_with = label;
  }
  const double score = emissions_.score(label);
  const double needed = cutoff_.value() - score - scorer_.opening(label);
  const std::vector<Hopeful>& sources = sources_[scorer_.starts_word(label)];
  cutoff_.reserve(sources.size());
  size_t count = extension_count_;
  if (extensions_.size() < count + sources.size()) extensions_.resize(2 * (count + sources.size()));
  for (const auto [ceiling, source] : sources) {
    if (ceiling <= needed || continuations_[source].has_child_with == label) continue;
    const Prefix& prefix = prefixes[source];
    const TextScore text = scorer_.score_after(prefix.text, label);
    const double rank = prefix.before(label).sum + score + text.estimate;
    extensions_[count] = {rank, source, label, text};
    count += cutoff_.offer(rank);
  }
  extension_count_ = count;
}

void Search::keep_the_best(Beam& beam) {
  cutoff_.raise();
  size_t ties = cutoff_.ties();
  const auto has_place = [&, cutoff = cutoff_.value()](double rank) {
    if (rank == cutoff && ties > 0) [[unlikely]]
      return ties-- > 0;
    return rank > cutoff;
  };
  const auto start_label = [&](const Prefix& source, int32_t label) {
    Paths paths = after(source.before(label), emissions_.score(label));
    paths.labels = beam.chains.append(paths.labels, label, beam.frames);
    return paths;
  };

  next_.clear();
  const auto is_kept = [&](size_t index) { return has_place(continuations_[index].rank); };
  for (const int32_t index : indices_where(continuations_.size(), chosen_, is_kept)) {
    const Prefix& old = beam.prefixes[index];
    const Continuation& continuation = continuations_[index];
    Paths in_label = after(old.ending[kInLabel], emissions_.score(old.label));
    if (continuation.parent != kNobody) {
      const Prefix& parent = beam.prefixes[continuation.parent];
      if (parent.before(old.label).best > old.ending[kInLabel].best)
        in_label = start_label(parent, old.label);
    }
    in_label.sum = continuation.in_label;
    Prefix& prefix = next_.emplace_back(old);
    prefix.ending = {after(old.all(), emissions_.blank()), in_label};
    prefix.sum = continuation.sum;
  }
  const auto is_added = [&](size_t index) { return has_place(extensions_[index].rank); };
  for (const int32_t index : indices_where(extension_count_, chosen_, is_added)) {
    const auto& [rank, source_index, label, score] = extensions_[index];
    const Prefix& source = beam.prefixes[source_index];
    const Paths paths = start_label(source, label);
    next_.push_back({{Paths{}, paths},
                     paths.sum,
                     hash_with(source.hash, label),
                     source.hash,
                     label,
                     scorer_.text_after(source.text, label, score, beam.chains, recent_scores_)});
  }
  std::swap(beam.prefixes, next_);
}

// A recording may stop within a word that the model forbids, which must not cost all the words before it.
void Search::update_fallback(Beam& beam) {
  if (std::ranges::any_of(beam.prefixes, &Prefix::can_end)) [[likely]] {
    beam.fallback.reset();
    return;
  }
  if (!beam.fallback) {
    beam.fallback = std::ranges::max(next_, {}, [&](const Prefix& prefix) {
      return prefix.can_end() ? prefix.sum + scorer_.final_score(prefix.text, beam.chains) : kImpossible;
    });
  }
  emissions_.stop_pruning();
  beam.fallback->ending = {after(beam.fallback->all(), emissions_.blank()), Paths{}};
  beam.fallback->sum += emissions_.blank();
}

// Over a long recording a beam fills up with texts that differ only in near ties long past, and has no room
// left for a choice at the present frame. Such variants can no longer overtake each other, so only as many of
// them stay as can be results.
void Search::drop_old_variants(Beam& beam) const {
  std::vector<std::tuple<uint64_t, double, size_t>> variants;  // The future, minus the rank, and the index.
  for (const Prefix& prefix : beam.prefixes) {
    uint64_t future = Scorer::future_of(prefix.text);
    Chains::Chain chain = prefix.all().labels;
    for (int count = 0; count < kLabelsThatVariantsShare; ++count, chain = beam.chains[chain].before) {
      const Chains::Link& link = beam.chains[chain];
      future += hash_with(uint64_t{link.value} << 32 | link.frame, count);
    }
    variants.emplace_back(future, -(prefix.sum + prefix.text.estimate), variants.size());
  }
  std::ranges::sort(variants);
  for (size_t place = results_; place < variants.size(); ++place) {
    const auto [future, rank, index] = variants[place];
    if (future == std::get<0>(variants[place - results_])) beam.prefixes[index].sum = kImpossible;
  }
  std::erase_if(beam.prefixes, [](const Prefix& prefix) { return prefix.sum == kImpossible; });
}

}  // namespace seqkern::beam
