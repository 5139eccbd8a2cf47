// How a kernel asks for its Schedule.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/workspace.h"
#include "cuda/attention/schedule.h"
#include "cuda/device.h"

namespace seqkern::cuda {

enum class Side : uint8_t { kQueries, kKeys };

// How a kernel cuts the sequences. Even one without keys has a tile of them.
struct Cut {
  static constexpr int kMostSplits = 256;

  Side side;
  int tile_rows;
  int64_t heads;
  Order order = {};
  int token_rows = 1;                 // More where the heads of a group share a tile.
  bool has_shared_keys_once = false;  // Keys that all items share then count as the first one's.
  // For a dense batch, those of each tile. Otherwise about as many works are wanted for a head of all
  // sequences together, and each is split by the keys that it sees, in parts of at least `fewest_keys`.
  int splits = 1;
  int fewest_keys = 1;

  // Under batch_invariant a sequence is split by its own lengths alone. A short one is best served by many
  // splits, and many long ones by few. Dividing by the queries bounds the slots.
  SEQKERN_INLINE static int own_splits(int64_t keys, int queries = 1) {
    const auto splits = static_cast<int>(lesser(ceil_div(keys, 256), 7 + ceil_div(keys, 2048)));
    return static_cast<int>(clamped((splits + queries - 1) / (queries > 0 ? queries : 1), 1, kMostSplits));
  }
};

// Makes the schedules of one call, which all rank the sequences alike.
class Scheduler {
 public:
  static constexpr int kMostCuts = 4;

  // Packed sequences are always listed.
  Scheduler(const AttentionInputs& inputs, WorkspaceCarver& carver, bool lists = false);

  bool is_listed() const { return is_listed_; }

  Schedule add(const Cut& cut);

  // Queues the listing, if there is any. It also clears `counter`, unless that is null.
  void launch(const Queue& queue, unsigned* counter = nullptr) const;

  struct Lists {
    StoredSpan* sequences = nullptr;  // By rank, and then room for them in their own order.
    int count = 0;
    Cut cuts[kMostCuts] = {};
    Listing* lists[kMostCuts] = {};
    uint32_t capacities[kMostCuts] = {};
  };

 private:
  const AttentionInputs& inputs_;
  WorkspaceCarver& carver_;
  bool is_listed_;
  Lists lists_;
};

// No sequence that a call serves has more queries.
inline int64_t most_queries(const AttentionInputs& inputs) {
  return lesser(inputs.q_len, inputs.packing.served.end - 1);
}

// A packed step of decoding, by all appearances. If one sequence has all the queries, they are still few.
inline bool is_decoding_step(const AttentionInputs& inputs) {
  return inputs.packing && inputs.q_len <= 2 * inputs.batch && !attends_to_itself(inputs) &&
         !inputs.batch_invariant;
}

// Whether the call suits a kernel for up to this many queries of a key head.
inline bool has_few_rows(const AttentionInputs& inputs, int rows) {
  return inputs.group_size() *
             (lesser(is_decoding_step(inputs) ? typical_queries(inputs) : INT32_MAX, most_queries(inputs))) <=
         rows;
}

}  // namespace seqkern::cuda
