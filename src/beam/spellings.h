// A tree of a model's words, with a node for each run of bytes that some word starts with.
//
// It is a double array: a node's child for a byte lies at that distance from the node's base, so a step takes
// no search. The children of different nodes interleave, and each names its parent.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "beam/arpa.h"

namespace seqkern::beam {

class Spellings {
 public:
  using Node = uint32_t;
  static constexpr Node kUnknown = 0;  // What no word starts with. It has no children.
  static constexpr Node kEmpty = 1;
  static constexpr WordId kNoWord = UINT32_MAX;

  Spellings() = default;
  explicit Spellings(std::vector<Word>& words);  // It reorders them.

  Node followed_by(Node node, std::string_view text) const {
    for (const unsigned char byte : text) {
      const Node child = nodes_[node].base + byte;
      node = child & -Node{nodes_[child].parent == node};  // A branch would be mispredicted.
    }
    return node;
  }

  WordId word(Node node) const { return nodes_[node].word; }

  // The greatest 1-gram probability of the words that start so.
  float best_probability(Node node) const { return nodes_[node].best_probability; }

 private:
  static constexpr Node kVacant = UINT32_MAX;
  static constexpr size_t kBytes = 256;

  struct Contents {
    Node parent = kVacant;
    Node base = 0;
    WordId word = kNoWord;
    float best_probability = -std::numeric_limits<float>::infinity();
  };

  void add_branch(Node node, std::span<const Word> words, size_t depth, Node& first_vacant);
  Node base_for(std::span<const uint8_t> bytes, Node& first_vacant);

  std::vector<Contents> nodes_;  // It reaches kBytes past every base.
};

}  // namespace seqkern::beam
