// A tree of a model's words, with a node for each run of bytes that some word starts with.
#pragma once

#include <bit>
#include <cstdint>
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
    for (const char byte : text) node = child_of(node, byte);
    return node;
  }

  WordId word(Node node) const { return nodes_[node].word; }

  // The greatest 1-gram probability of the words that start so.
  float best_probability(Node node) const { return nodes_[node].best_probability; }

 private:
  // Compares eight children's bytes at a time. Most nodes have fewer, and then no branch is hard to predict.
  Node child_of(Node node, unsigned char byte) const {
    constexpr uint64_t kOnes = 0x0101010101010101;
    const Node end = nodes_[node + 1].first_child;
    for (Node first = nodes_[node].first_child;; first += 8) {
      const uint64_t differences = eight_bytes_at(&bytes_[first]) ^ kOnes * byte;
      const Node child = first + std::countr_zero((differences - kOnes) & ~differences & kOnes * 0x80) / 8;
      if (child < first + 8 || first + 8 >= end) return child < end ? child : kUnknown;
    }
  }

  // Nodes are in breadth-first order, so that one's children end where the next one's start.
  struct Contents {
    Node first_child;
    WordId word;
    float best_probability;
  };

  std::vector<Contents> nodes_;
  std::vector<char> bytes_;  // The last of each node, and then padding.
};

}  // namespace seqkern::beam
