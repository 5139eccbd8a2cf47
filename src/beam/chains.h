// Sequences that grow at their ends and share their beginnings, as the labels and words in a beam do.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

namespace seqkern::beam {

class Chains {
 public:
  using Chain = uint32_t;  // Its last link.
  static constexpr Chain kEmpty = 0;

  struct Link {
    Chain before;
    uint32_t value;
    int32_t frame;
  };

  const Link& operator[](Chain chain) const { return links_[chain]; }

  Chain append(Chain chain, uint32_t value, int32_t frame = 0) {
    if (links_.size() == UINT32_MAX) throw std::bad_alloc();
    links_.push_back({chain, value, frame});
    return links_.size() - 1;
  }

  // Frees the links that nothing uses, once there may be enough of them to pay for finding them.
  // for_each_chain(visit) calls visit(Chain&) on every chain in use, which may be renumbered.
  template <class ForEachChain>
  void collect(const ForEachChain& for_each_chain) {
    if (links_.size() < next_collection_) return;
    std::vector<Chain> moved_to(links_.size());  // At first only whether it is in use.
    for_each_chain([&](Chain chain) {
      for (; chain != kEmpty && moved_to[chain] == 0; chain = links_[chain].before) moved_to[chain] = 1;
    });
    Chain kept = 1;
    for (size_t index = 1; index < links_.size(); ++index) {
      if (moved_to[index] == 0) continue;
      links_[kept] = {moved_to[links_[index].before], links_[index].value, links_[index].frame};
      moved_to[index] = kept++;
    }
    for_each_chain([&](Chain& chain) { chain = moved_to[chain]; });
    links_.resize(kept);
    next_collection_ = size_t{2} * kept + kLeastCollected;
  }

 private:
  static constexpr size_t kLeastCollected = 2048;

  std::vector<Link> links_{Link{kEmpty, 0, -1}};  // The first is like no label at any frame.
  size_t next_collection_ = kLeastCollected;
};

}  // namespace seqkern::beam
