#include "beam/spellings.h"

#include <algorithm>
#include <limits>
#include <queue>

namespace seqkern::beam {

Spellings::Spellings(std::vector<Word>& words) {
  constexpr float kImpossible = -std::numeric_limits<float>::infinity();
  std::ranges::sort(words, {}, &Word::text);

  // The words below a node that is still to be filled in, and how many bytes they share.
  struct Branch {
    uint32_t first, end, depth;
  };
  std::queue<Branch> waiting({{0, 0, 0}, {0, static_cast<uint32_t>(words.size()), 0}});
  bytes_.resize(waiting.size());
  for (; !waiting.empty(); waiting.pop()) {
    const auto [first, end, depth] = waiting.front();
    Contents node{static_cast<Node>(bytes_.size()), kNoWord, kImpossible};
    for (uint32_t index = first; index < end; ++index) {
      const Word& word = words[index];
      node.best_probability = std::max(node.best_probability, word.probability);
      if (word.text.size() == depth) {
        node.word = word.id;
      } else if (bytes_.size() > node.first_child && bytes_.back() == word.text[depth]) {
        ++waiting.back().end;
      } else {
        bytes_.push_back(word.text[depth]);
        waiting.push({index, index + 1, depth + 1});
      }
    }
    nodes_.push_back(node);
  }
  nodes_.push_back({static_cast<Node>(bytes_.size()), kNoWord, kImpossible});
  bytes_.resize(bytes_.size() + 8);
}

}  // namespace seqkern::beam
