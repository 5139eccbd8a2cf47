// Finds every occurrence of the hotwords in a text as it grows: an Aho-Corasick automaton over labels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "seqkern/beam_search.h"

namespace seqkern::beam {

class Hotwords {
 public:
  // The longest end of the text that a hotword starts with.
  using Match = uint32_t;
  static constexpr Match kNone = 0;

  // Their labels are below `classes`, and none is empty.
  Hotwords(std::span<const CtcHotword> hotwords, int64_t classes);

  bool empty() const { return nodes_.size() == 1; }

  Match followed_by(Match match, int32_t label) const {
    for (; match != kNone; match = nodes_[match].shorter) {
      const auto& children = nodes_[match].children;
      const auto found = std::ranges::find(children, label, &Child::label);
      if (found != children.end()) return found->match;
    }
    return first_[label];
  }

  // Of all hotwords that end here.
  double bonus(Match match) const { return nodes_[match].bonus; }

  // The share of a bonus that has been earned so far. It keeps an unfinished hotword in the beam.
  double credit(Match match) const { return nodes_[match].credit; }

  // No further label has a greater bonus and credit.
  double ceiling(Match match) const { return nodes_[match].ceiling; }

  // The most that one hotword adds or takes, with those that lie within it.
  double greatest_sway() const { return greatest_sway_; }

 private:
  struct Child {
    int32_t label;
    Match match;
  };

  struct Node {
    std::vector<Child> children;
    Match shorter = kNone;  // The longest end of this match that is a match too.
    double bonus = 0, credit = 0, ceiling = 0;
    double sway = 0;  // The sizes of the bonuses along the match, added up.
  };

  void add(const CtcHotword& hotword);

  std::vector<Node> nodes_;
  std::vector<Match> first_;  // By label, from kNone.
  double greatest_sway_ = 0;
};

}  // namespace seqkern::beam
