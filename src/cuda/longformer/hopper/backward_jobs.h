// The jobs of the backward of Longformer's ordinary rows.
//
// The band's jobs are those of plain attention, with the tokens that are not ordinary hidden. A few global
// keys are left to a narrow kernel. An item's many are gathered into tiles of their own, which meet every
// query. The first of these tiles is shared out among jobs that run beside the band's jobs for the same
// queries, and add to sums. Any further tile is one long job, so the workspace does not depend on the number
// of global tokens.
#pragma once

#include "cuda/attention/hopper/backward/jobs.h"
#include "cuda/longformer/gathered_tile.h"
#include "cuda/longformer/token_index.h"

namespace seqkern::cuda::hopper::backward {

struct LongformerJobs {
  // A run of tickets is a share of the first gathered tile, and this many tiles of the band.
  static constexpr int kRunTiles = 8;

  const Jobs& band;  // A lane is a whole head.
  const AttentionInputs& inputs;
  const TokenIndex& tokens;
  int gathered_tiles;  // For each head: the most that any item needs.

  SEQKERN_INLINE static int tiles_needed(const TokenIndex& tokens, int item) {
    return tokens.has_many_globals(item) ? (tokens.global_count(item) + kJobKeys - 1) / kJobKeys : 0;
  }

  SEQKERN_INLINE int count() const { return long_jobs() + band.key_heads * jobs_per_lane(); }
  SEQKERN_INLINE int of_each_head() const {
    return (gathered_tiles > 0 ? gathered_tiles - 1 : 0) + jobs_per_lane();
  }

  // All but `validity`. The long jobs come first.
  SEQKERN_INLINE Job job(uint32_t ticket) const {
    const uint32_t lanes = band.key_heads;
    if (ticket < long_jobs()) return gathered_job(ticket % lanes, 1 + ticket / lanes, {0, tokens.length});
    const uint32_t lane = (ticket - long_jobs()) / jobs_per_lane();
    const uint32_t place = (ticket - long_jobs()) % jobs_per_lane();
    if (gathered_tiles == 0) return band_job(lane, static_cast<int>(place));
    const auto first_tile = static_cast<int>(place / (kRunTiles + 1) * kRunTiles);
    const auto in_run = static_cast<int>(place % (kRunTiles + 1));
    if (in_run > 0) return band_job(lane, first_tile + in_run - 1);
    return gathered_job(lane, 0, {first_tile * kJobKeys, (first_tile + kRunTiles) * kJobKeys});
  }

 private:
  static constexpr int kJobKeys = GatheredTile::kRows;
  static_assert(kJobKeys == kMostJobKeys);

  SEQKERN_INLINE uint32_t long_jobs() const {
    return gathered_tiles > 0 ? band.key_heads * (gathered_tiles - 1) : 0;
  }
  SEQKERN_INLINE uint32_t jobs_per_lane() const {
    return band.schedule.dense_tiles() +
           (gathered_tiles > 0 ? (band.schedule.dense_tiles() + kRunTiles - 1) / kRunTiles : 0);
  }

  SEQKERN_INLINE Job band_job(uint32_t lane, int tile) const {
    // An unlimited window reaches the whole length too.
    const auto window = static_cast<uint64_t>(inputs.visibility.left);
    const int reach =
        window < static_cast<uint64_t>(tokens.length) ? static_cast<int>(window) : tokens.length;
    const int first_key = tile * kJobKeys;
    Job job = job_of(lane, first_key, reach, {first_key - reach, first_key + kJobKeys + reach});
    for (int word = 0; word < kJobKeys / 32; ++word) {
      job.hidden[word] = tokens.special(job.index)[first_key / 32 + word];
    }
    return skipped_if_empty(job);
  }

  SEQKERN_INLINE Job gathered_job(uint32_t lane, int tile, QueryRange queries) const {
    Job job = job_of(lane, tile * kJobKeys, tokens.length + kJobKeys, queries);
    job.is_gathered = true;
    const int count = tokens.has_many_globals(job.index) ? tokens.global_count(job.index) - job.first_key : 0;
    for (int word = 0; word < kJobKeys / 32; ++word) {
      job.hidden[word] =
          GatheredTile::empty_rows(2 * word, count) | GatheredTile::empty_rows(2 * word + 1, count) << 16;
    }
    return skipped_if_empty(job);
  }

  SEQKERN_INLINE static Job skipped_if_empty(Job job) {
    if ((job.hidden[0] & job.hidden[1] & job.hidden[2] & job.hidden[3]) == ~0U) job.steps.tiles = 0;
    return job;
  }

  // Its pattern knows no last key, since the rows past that are hidden.
  SEQKERN_INLINE Job job_of(uint32_t lane, int first_key, int reach, QueryRange queries) const {
    const auto heads = static_cast<uint32_t>(inputs.q_heads);
    const auto head = static_cast<int>(lane % heads);
    const int first_query = queries.begin > 0 ? queries.begin / kStepQueries * kStepQueries : 0;
    const int end = queries.end < tokens.length ? queries.end : tokens.length;
    const auto item = static_cast<int>(lane / heads);
    return {{{-reach, reach, first_key + kJobKeys}, item, item, item, tokens.length, tokens.length},
            head,
            first_key,
            {head, 1, first_query, (end - first_query + kStepQueries - 1) / kStepQueries},
            static_cast<int>(lane)};
  }
};

}  // namespace seqkern::cuda::hopper::backward
