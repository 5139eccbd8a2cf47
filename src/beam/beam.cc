#include "beam/beam.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace seqkern::beam {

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

// Over a long recording a beam fills up with texts that differ only in near ties long past, and has no room
// left for a choice at the present frame. Such variants can no longer overtake each other, so only as many of
// them stay as can be results.
void Beam::drop_old_variants(size_t results) {
  constexpr int kLabelsThatVariantsShare = 16;                 // About three words of letters.
  std::vector<std::tuple<uint64_t, double, size_t>> variants;  // The future, minus the rank, and the index.
  for (const Prefix& prefix : prefixes) {
    uint64_t future = Scorer::future_of(prefix.text);
    Chains::Chain chain = prefix.all().labels;
    for (int count = 0; count < kLabelsThatVariantsShare; ++count, chain = chains[chain].before) {
      const Chains::Link& link = chains[chain];
      future += hash_with(uint64_t{link.value} << 32 | link.frame, count);
    }
    variants.emplace_back(future, -(prefix.sum + prefix.text.estimate), variants.size());
  }
  std::ranges::sort(variants);
  for (size_t place = results; place < variants.size(); ++place) {
    const auto [future, rank, index] = variants[place];
    if (future == std::get<0>(variants[place - results])) prefixes[index].sum = kImpossible;
  }
  std::erase_if(prefixes, [](const Prefix& prefix) { return prefix.sum == kImpossible; });
}

void Beam::collect_chains() {
  chains.collect([&](const auto& visit) {
    const auto visit_chains_of = [&](Prefix& prefix) {
      for (Paths& paths : prefix.ending) visit(paths.labels);
      visit(prefix.text.words);
    };
    std::ranges::for_each(prefixes, visit_chains_of);
    if (fallback) visit_chains_of(*fallback);
  });
}

}  // namespace seqkern::beam
