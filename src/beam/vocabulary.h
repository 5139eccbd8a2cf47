// Numbers the words of a file while it is read. It knows them only by their hashes.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "beam/arpa_lines.h"
#include "beam/ngram_table.h"

namespace seqkern::beam {

class Vocabulary {
 public:
  static constexpr WordId kAbsent = UINT32_MAX;

  explicit Vocabulary(uint64_t seed) : seed_(seed), slots_(16) {}

  // A word that outlasts its line, while its slot is being fetched from memory.
  struct Query {
    uint64_t hash;
    size_t size;
    std::array<char, ArpaLines::kReadableBytes> start;

    std::string shown() const {
      return std::string(start.data(), std::min(size, start.size())).append(size > start.size() ? "..." : "");
    }
  };

  // Here and below, `word` is a field of a line.
  void start_query(std::string_view word, Query& query) const {
    query.hash = hash_of(word);
    query.size = word.size();
    std::memcpy(query.start.data(), word.data(), query.start.size());
    __builtin_prefetch(&slots_[query.hash & (slots_.size() - 1)]);
  }

  WordId find(const Query& query) const { return slots_[place_of(query.hash)].id; }

  // Gives it the next number. False if it has one.
  bool add(std::string_view word) {
    const uint64_t hash = hash_of(word);
    Slot& slot = slots_[place_of(hash)];
    if (slot.id != kAbsent) return false;
    slot = {hash, count_++};
    if (size_t{2} * count_ > slots_.size()) grow();
    return true;
  }

 private:
#pragma pack(push, 4)
  struct Slot {
    uint64_t hash = 0;
    WordId id = kAbsent;
  };
#pragma pack(pop)

  uint64_t hash_of(std::string_view word) const {
    uint64_t hash = seed_ * (word.size() + 1);
    for (; word.size() > 8; word.remove_prefix(8)) hash = hash_with(hash, eight_bytes_at(word.data()));
    return hash_with(hash, eight_bytes_at(word.data()) << (64 - 8 * word.size()));
  }

  size_t place_of(uint64_t hash) const {
    size_t place = hash & (slots_.size() - 1);
    while (slots_[place].hash != hash && slots_[place].id != kAbsent)
      place = (place + 1) & (slots_.size() - 1);
    return place;
  }

  void grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    for (const Slot& slot : old) {
      if (slot.id != kAbsent) slots_[place_of(slot.hash)] = slot;
    }
  }

  uint64_t seed_;
  std::vector<Slot> slots_;
  WordId count_ = 0;
};

}  // namespace seqkern::beam
