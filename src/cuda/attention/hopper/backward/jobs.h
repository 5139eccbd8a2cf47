// How the backward's work is divided among blocks, and which queries each tile of keys meets.
//
// A job is one tile of keys, whose gradients stay in registers while tiles of queries stream past, one a
// step. The jobs that meet the same queries form a lane: a sequence, a key head, and a share of its query
// heads and rows. Blocks take jobs by ticket. A deterministic sum makes a job wait only for jobs with lower
// tickets, which have started, so no number of resident blocks can deadlock.
#pragma once

#include <cstdint>

#include "cuda/attention/scheduler.h"

namespace seqkern::cuda::hopper::backward {

inline constexpr int kStepQueries = 64;
inline constexpr int kMostJobKeys = 128;

// The tiles of queries that a job meets.
struct QuerySteps {
  int first_head;
  int heads;
  int first_query;
  int tiles;

  struct Step {
    int head;
    int query;  // The first.
  };

  // From the last queries down, so that the jobs of a causal lane read the same tiles at the same time, and
  // those of a window never wait for their turn.
  SEQKERN_INLINE Step first() const { return {first_head, first_query + (tiles - 1) * kStepQueries}; }

  SEQKERN_INLINE bool has(Step step) const {
    return step.query >= first_query && step.head < first_head + heads;
  }

  // In a deterministic backward all heads take a tile before the next, or a short job would wait at each head
  // for a long job's turn. Elsewhere one head after the other is faster by a twentieth.
  SEQKERN_INLINE Step after(Step step, int count, bool is_deterministic) const {
    if (is_deterministic) {
      for (step.head += count; count > 0 && step.head >= first_head + heads; --count)
        step = {step.head - heads, step.query - kStepQueries};
    } else {
      for (step.query -= count * kStepQueries; count > 0 && step.query < first_query; --count)
        step = {step.head + 1, step.query + tiles * kStepQueries};
    }
    return step;
  }

  // Calls visit(head, first query).
  template <class Visit>
  SEQKERN_INLINE void for_each(bool is_deterministic, Visit visit) const {
    for (Step step = first(); has(step); step = after(step, 1, is_deterministic))
      visit(step.head, step.query);
  }
};

struct QueryRange {
  int begin;
  int end;
};

struct Job : Span {
  int kv_head = 0;
  int first_key = 0;
  QuerySteps steps = {};
  int key_head = 0;     // Among those of all sequences, in the order of their tickets.
  int place = 0;        // Among the jobs of its key head.
  int turn = 0;         // Among the jobs that add to the same keys' gradients.
  int shown_steps = 0;  // These two for a kernel that may mask.
  int first_position = 0;
  float validity = 1;
  bool is_gathered = false;  // Its keys are no neighbours, and only its walk knows where they lie.
  uint32_t hidden[kMostJobKeys / 32] = {};  // A bit for each row of the tile that must be zeros.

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

struct Jobs {
  Schedule schedule;  // Its heads are a sequence's lanes.
  int job_keys = 0;
  Divisor group;
  int head_shares = 1;  // Divides the group's size.
  int row_shares = 1;
  int key_heads = 0;
  // The jobs of a key head clear the sums of dq for the one this much later, whose tickets all follow theirs.
  int heads_ahead = 0;

  static Jobs plan(const AttentionBackwardProblem& problem, int job_keys, const DeviceInfo& device,
                   Scheduler& scheduler);

  // Whether several jobs add to the gradients of the same keys.
  bool share_keys(const AttentionInputs& inputs) const {
    return head_shares * row_shares > 1 || inputs.kv_batch < inputs.batch;
  }

  // `tile_keys` is job_keys, as a constant.
  SEQKERN_INLINE uint32_t of_each_key_head(const Span& sequence, uint32_t tile_keys) const {
    return ((sequence.k_len > 0 ? sequence.k_len - 1 : 0) / tile_keys + 1) * shares();
  }

  // All up to `turn`.
  SEQKERN_INLINE Job job(const Work& work, const AttentionInputs& inputs) const {
    const Span sequence = schedule.sequence(work.item, inputs);
    const uint32_t share = work.head % shares();
    const auto kv_head = static_cast<int>(work.head / shares());
    const auto share_heads = static_cast<int>(static_cast<uint32_t>(group.value()) / head_shares);
    const uint32_t steps = (sequence.q_len + kStepQueries - 1) / kStepQueries;
    const auto share_rows = static_cast<int>((steps + row_shares - 1) / row_shares * kStepQueries);
    const int first_key = work.tile * job_keys;
    const int first_row = static_cast<int>(share % row_shares) * share_rows;
    const Range queries = sequence.pattern()
                              .queries_of_any({first_key, first_key + job_keys}, sequence.q_len)
                              .intersect({first_row, first_row + share_rows});
    const int first_query = static_cast<int>(queries.begin) & -kStepQueries;
    const int rows = queries.empty() ? 0 : static_cast<int>(queries.end) - first_query;
    return {sequence,
            kv_head,
            first_key,
            {.first_head = kv_head * group.value() + static_cast<int>(share / row_shares) * share_heads,
             .heads = share_heads,
             .first_query = first_query,
             .tiles = (rows + kStepQueries - 1) / kStepQueries},
            work.item * static_cast<int>(inputs.kv_heads) + kv_head,
            static_cast<int>(share) * work.tiles + work.tile,
            static_cast<int>((items_share_keys(inputs) ? work.item * shares() : 0) + share)};
  }

 private:
  SEQKERN_INLINE uint32_t shares() const { return head_shares * row_shares; }
};

}  // namespace seqkern::cuda::hopper::backward
