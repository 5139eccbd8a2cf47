#include "beam/spellings.h"

#include <algorithm>
#include <array>

namespace seqkern::beam {

Spellings::Spellings(std::vector<Word>& words) : nodes_(2 * kBytes) {
  std::ranges::sort(words, {}, &Word::text);
  Node first_vacant = kBytes;  // No base is then negative.
  add_branch(kEmpty, words, 0, first_vacant);
  nodes_.shrink_to_fit();
}

// `words` are all that start with the `depth` bytes of `node`. kMaxWordBytes bounds the recursion.
// NOLINTNEXTLINE(misc-no-recursion)
void Spellings::add_branch(Node node, std::span<const Word> words, size_t depth, Node& first_vacant) {
  std::array<uint8_t, kBytes> bytes;
  size_t children = 0;
  for (const Word& word : words) {
    nodes_[node].best_probability = std::max(nodes_[node].best_probability, word.probability);
    if (word.text.size() == depth) {
      nodes_[node].word = word.id;
    } else if (const uint8_t byte = word.text[depth]; children == 0 || bytes[children - 1] != byte) {
      bytes[children++] = byte;
    }
  }
  if (children == 0) return;
  const std::span next_bytes(bytes.data(), children);
  const Node base = base_for(next_bytes, first_vacant);
  nodes_[node].base = base;
  for (const uint8_t byte : next_bytes) nodes_[base + byte].parent = node;

  auto first = std::ranges::find_if(words, [&](const Word& word) { return word.text.size() > depth; });
  for (const uint8_t byte : next_bytes) {
    const auto end = std::find_if(
        first, words.end(), [&](const Word& word) { return static_cast<uint8_t>(word.text[depth]) != byte; });
    add_branch(base + byte, {first, end}, depth + 1, first_vacant);
    first = end;
  }
}

// Takes the first place with room for all the children. Giving up gaps far from the end bounds the search.
Spellings::Node Spellings::base_for(std::span<const uint8_t> bytes, Node& first_vacant) {
  first_vacant = std::max<Node>(first_vacant, nodes_.size() - 2 * kBytes);
  while (nodes_[first_vacant].parent != kVacant) ++first_vacant;
  for (Node base = first_vacant - bytes.front();; ++base) {
    if (nodes_.size() <= base + kBytes) nodes_.resize(base + kBytes + 1);
    if (std::ranges::all_of(bytes, [&](uint8_t byte) { return nodes_[base + byte].parent == kVacant; }))
      return base;
  }
}

}  // namespace seqkern::beam
