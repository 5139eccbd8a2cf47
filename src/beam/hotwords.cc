#include "beam/hotwords.h"

#include <cmath>

namespace seqkern::beam {

Hotwords::Hotwords(std::span<const CtcHotword> hotwords, int64_t classes)
    : nodes_(1), first_(classes, kNone) {
  for (const CtcHotword& hotword : hotwords) add(hotword);
  for (const Child& child : nodes_[kNone].children) first_[child.label] = child.match;

  // By rising length, so that a shorter match is complete before a longer one inherits from it.
  std::vector<Match> order{kNone};
  for (size_t index = 0; index < order.size(); ++index) {
    Node& node = nodes_[order[index]];
    node.ceiling = nodes_[node.shorter].ceiling;
    for (const auto [label, match] : node.children) {
      Node& child = nodes_[match];
      if (index > 0) child.shorter = followed_by(node.shorter, label);
      child.bonus += nodes_[child.shorter].bonus;
      child.credit = std::max(child.credit, nodes_[child.shorter].credit);
      node.ceiling = std::max(node.ceiling, child.bonus + child.credit);
      child.sway = node.sway + std::abs(child.bonus);
      greatest_sway_ = std::max(greatest_sway_, child.sway);
      order.push_back(match);
    }
  }
}

void Hotwords::add(const CtcHotword& hotword) {
  Match match = kNone;
  for (size_t done = 0; done < hotword.labels.size(); ++done) {
    const double share = static_cast<double>(done) / static_cast<double>(hotword.labels.size());
    nodes_[match].credit = std::max(nodes_[match].credit, share * hotword.bonus);
    const auto label = static_cast<int32_t>(hotword.labels[done]);
    std::vector<Child>& children = nodes_[match].children;
    const auto found = std::ranges::find(children, label, &Child::label);
    if (found != children.end()) {
      match = found->match;
    } else {
      match = nodes_.size();
      children.push_back({label, match});
      nodes_.emplace_back();
    }
  }
  nodes_[match].bonus += hotword.bonus;
}

}  // namespace seqkern::beam
