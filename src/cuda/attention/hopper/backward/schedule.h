// How the backward's work is divided among blocks, and which queries each tile of keys meets.
//
// A job is one tile of keys, whose gradients stay in registers while tiles of queries stream past, one a
// step. The jobs that meet the same queries form a lane: an item, a key head, and a share of its query heads
// and rows. Blocks take jobs by ticket. A deterministic sum makes a job wait only for jobs with lower
// tickets, which have started, so no number of resident blocks can deadlock.
#pragma once

#include <cstdint>

#include "backend/attention_problem.h"
#include "cuda/device.h"
#include "cuda/longformer/gathered_tile.h"

namespace seqkern::cuda::hopper::backward {

inline constexpr int kStepQueries = 64;
inline constexpr int kLongformerJobKeys = GatheredTile::kRows;

// The tiles of queries that a job meets.
struct QuerySteps {
  int first_head;
  int heads;
  int first_query;
  int tiles;

  SEQKERN_INLINE bool starts_head(int query) const {
    return query == first_query + (tiles - 1) * kStepQueries;
  }

  // Calls visit(head, first query). From the last queries down, so that the jobs of a causal lane read the
  // same tiles at the same time, and those of a window never wait for their turn.
  template <class Visit>
  SEQKERN_INLINE void for_each(Visit visit) const {
    for (int head = first_head; head < first_head + heads; ++head) {
      for (int tile = tiles - 1; tile >= 0; --tile) visit(head, first_query + tile * kStepQueries);
    }
  }
};

struct QueryRange {
  int begin;
  int end;
};

struct Job {
  int item;
  int kv_head;
  int first_key;
  QuerySteps steps;
  // The item's KeyPattern.
  int first_shift;
  int last_shift;
  int key_count;
  int place = 0;  // Among the jobs of its key head.
  int turn = 0;   // Among the jobs that add to the same keys' gradients.
  float validity = 1;
  // For Longformer. A gathered job's keys count the item's global tokens, and lie in GatheredTile's order.
  bool is_gathered = false;
  uint32_t hidden[kLongformerJobKeys / 32] = {};  // A bit for each row of the tile that must be zeros.

  SEQKERN_INLINE bool hides(uint32_t row) const { return (hidden[row / 32] >> row % 32 & 1) != 0; }

  // The steps whose queries all see all of `count` keys, by their first queries.
  SEQKERN_INLINE QueryRange steps_seeing_all(int key, int count) const {
    if (key + count > key_count) return {0, 0};
    return {key + count - 1 - last_shift, key - first_shift - (kStepQueries - 1) + 1};
  }

  // How many jobs add to the gradient of a step's queries before this one.
  SEQKERN_INLINE int turn_at(int query, int job_keys) const {
    return first_key / job_keys - (query + first_shift > 0 ? query + first_shift : 0) / job_keys;
  }
};

struct Schedule {
  int job_keys;
  int key_tiles;
  int head_shares;  // Divides the group's size.
  int row_shares;
  int share_heads;
  int share_rows;  // A multiple of kStepQueries.
  int lanes;
  // Lanes that run side by side, longest jobs first. Few keep their queries in L2. More let a job get ahead
  // of the one that waits for its turns, and at the end let all blocks finish together.
  int abreast;
  int last_lanes;  // The others are a multiple of `abreast`.
  // The jobs of a key head clear the sums of dq for the one this much later, whose tickets all follow theirs.
  int heads_ahead;

  static Schedule plan(const AttentionBackwardProblem& problem, int job_keys, const DeviceInfo& device);

  SEQKERN_INLINE int jobs() const { return lanes * key_tiles; }

  // How many of a head's keys have gradients that several jobs add to: all or none.
  int64_t shared_keys(const AttentionInputs& inputs) const {
    return lanes > inputs.kv_batch * inputs.kv_heads ? inputs.k_len : 0;
  }

  // All but `validity`.
  SEQKERN_INLINE Job job(uint32_t ticket, const AttentionInputs& inputs) const {
    const uint32_t first_lanes = lanes - last_lanes;
    const bool is_last = ticket >= first_lanes * key_tiles;
    const uint32_t width = is_last ? last_lanes : abreast;
    const uint32_t first_lane = is_last ? first_lanes : ticket / (width * key_tiles) * width;
    const uint32_t lane = first_lane + (ticket - first_lane * key_tiles) % width;
    const uint32_t key_tile = (ticket - first_lane * key_tiles) / width;

    const uint32_t shares = head_shares * row_shares;
    const uint32_t share = lane % shares;
    const auto kv_heads = static_cast<uint32_t>(inputs.kv_heads);
    const auto kv_head = static_cast<int>(lane / shares % kv_heads);
    const auto item = static_cast<int>(lane / shares / kv_heads);

    const KeyPattern pattern = inputs.pattern(item);
    const int first_key = static_cast<int>(key_tile) * job_keys;
    const int64_t first_row = int64_t{share % row_shares} * share_rows;
    const Range queries = pattern.queries_of_any({first_key, first_key + job_keys}, inputs.q_len)
                              .intersect({first_row, first_row + share_rows});
    const auto first_query = static_cast<int>(round_down(queries.begin, kStepQueries));
    return {
        .item = item,
        .kv_head = kv_head,
        .first_key = first_key,
        .steps = {.first_head = (kv_head * head_shares + static_cast<int>(share / row_shares)) * share_heads,
                  .heads = share_heads,
                  .first_query = first_query,
                  .tiles = queries.empty()
                               ? 0
                               : static_cast<int>(ceil_div(queries.end - first_query, kStepQueries))},
        .first_shift = static_cast<int>(pattern.first_shift),
        .last_shift = static_cast<int>(pattern.last_shift),
        .key_count = static_cast<int>(pattern.key_count),
        .place = static_cast<int>(share * key_tiles + key_tile),
        .turn = static_cast<int>((inputs.kv_batch == 1 ? item * shares : 0) + share),
        .validity = 1};
  }
};

}  // namespace seqkern::cuda::hopper::backward
