// The n-grams of one order, each known only by a hash of its words.
//
// A file's word for how many there are cannot be trusted with memory, so no table can be made in advance.
// Entries are instead dealt into shards as they are read, and at the end each shard is sorted into buckets.
// That happens within the cache, and leaves no empty slots.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "beam/hash.h"

namespace seqkern::beam {

using WordId = uint32_t;

// 72 bits, made from the last word backwards. Two of a billion n-grams share them once in 9,000 models.
struct NgramKey {
  uint64_t hash;
  uint8_t shard;

  NgramKey preceded_by(WordId word) const {
    const uint64_t next = hash_with(hash, word);
    // The low byte, because hashes that collide after one more word are close, and so share their high ones.
    return {next, static_cast<uint8_t>(shard + next)};
  }
};

template <class Weights>
class NgramTable {
 public:
  // A position counts the entries in the order in which they were added.
  using Position = size_t;

  // `claimed` only keeps the last growth from overshooting.
  explicit NgramTable(uint64_t claimed = 0) {
    const double mean = static_cast<double>(claimed) / kShards;
    expected_ = static_cast<size_t>(mean + 5 * std::sqrt(mean)) + 4;
  }

  // These two give the position of an n-gram that was there already. `add` looks only now and then, which is
  // enough to stop a file that repeats itself endlessly.
  std::optional<Position> add(NgramKey key, const Weights& weights) {
    std::vector<Entry>& entries = shards_[key.shard].entries;
    if (entries.size() == entries.capacity()) entries.reserve(capacity_above(entries.size()));
    entries.push_back({key.hash, weights});
    dealt_to_.push_back(key.shard);
    if (entries.size() < next_trial_) [[likely]]
      return {};
    next_trial_ *= 2;
    std::vector<Entry> sorted;
    std::vector<uint32_t> starts;
    return sort_shard(key.shard, sorted, starts);
  }

  std::optional<Position> finish() {
    std::vector<Entry> sorted;
    for (size_t index = 0; index < kShards; ++index) {
      if (const auto repeated = sort_shard(index, sorted, shards_[index].starts)) return repeated;
      std::ranges::copy(sorted, shards_[index].entries.begin());
    }
    dealt_to_ = std::vector<uint8_t>();
    return {};
  }

  // Waiting for where the bucket starts would stall. Its usual place is near, and mostly in the same page.
  [[gnu::always_inline]] void prefetch(NgramKey key) const {
    const Shard& shard = shards_[key.shard];
    const size_t bucket = bucket_of(key.hash, shard.entries.size());
    __builtin_prefetch(shard.starts.data() + bucket);
    __builtin_prefetch(shard.entries.data() + kEntriesPerBucket * bucket);
  }

  // Null if it is absent.
  const Weights* find(NgramKey key) const {
    const Shard& shard = shards_[key.shard];
    const size_t bucket = bucket_of(key.hash, shard.entries.size());
    for (uint32_t index = shard.starts[bucket]; index < shard.starts[bucket + 1]; ++index) {
      if (shard.entries[index].hash == key.hash) return &shard.entries[index].weights;
    }
    return nullptr;
  }

 private:
  static constexpr size_t kShards = 256;
  static constexpr size_t kEntriesPerBucket = 2;

#pragma pack(push, 4)
  struct Entry {
    uint64_t hash;
    Weights weights;
  };
#pragma pack(pop)

  struct Shard {
    std::vector<Entry> entries;
    std::vector<uint32_t> starts;  // Of each bucket, and the end of the last.
  };

  static size_t buckets_for(size_t entries) { return entries / kEntriesPerBucket + 1; }
  static size_t bucket_of(uint64_t hash, size_t entries) {
    return (hash & 0xffffffff) * buckets_for(entries) >> 32;
  }

  // At most eight times what has been read.
  size_t capacity_above(size_t size) const {
    if (size >= expected_) return size + size / 8 + 1;
    size_t capacity = expected_;
    while (capacity / 8 > size) capacity /= 8;
    return capacity;
  }

  std::optional<Position> sort_shard(size_t shard, std::vector<Entry>& sorted,
                                     std::vector<uint32_t>& starts) const {
    const std::vector<Entry>& entries = shards_[shard].entries;
    starts.assign(buckets_for(entries.size()) + 1, 0);
    for (const Entry& entry : entries) ++starts[bucket_of(entry.hash, entries.size()) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    sorted.resize(entries.size());
    std::vector<uint32_t> ends = starts;
    for (size_t index = 0; index < entries.size(); ++index) {
      const size_t bucket = bucket_of(entries[index].hash, entries.size());
      for (uint32_t other = starts[bucket]; other < ends[bucket]; ++other) {
        if (sorted[other].hash == entries[index].hash) return position_of(shard, index);
      }
      sorted[ends[bucket]++] = entries[index];
    }
    return {};
  }

  Position position_of(size_t shard, size_t index) const {
    Position position = 0;
    while (dealt_to_[position] != shard || index-- > 0) ++position;
    return position;
  }

  std::array<Shard, kShards> shards_;
  std::vector<uint8_t> dealt_to_;  // Each entry's shard, until the table is finished.
  size_t expected_;
  size_t next_trial_ = 16;
};

}  // namespace seqkern::beam
