// A tile of queries, and the tiles of keys that it visits.
#pragma once

#include <cmath>

#include "cuda/attention/hopper/forward/config.cuh"
#include "cuda/attention/hopper/forward/parameters.h"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::forward {

// The dispatcher works it out and passes it on with the queries.
struct alignas(16) Work {
  int item;
  int head;
  int first_query;
  int steps;  // At least one, or 0 when no work is left.
  int first_key;
  int first_shift;  // These three as in KeyPattern.
  int last_shift;
  int key_count;
  float validity;
  int globals;         // Longformer's gathered keys are visited as though they lay just before the band.
  int clipped_pieces;  // What the start of the sequence cuts off the first query's band.
  uint32_t padding;  // Each warp that computes fills in the word of Longformer's bitmap that holds its rows.

  __device__ __forceinline__ int first_key_of_band() const {
    return first_key + ((globals + kPieceKeys - 1) & -kPieceKeys);
  }
};

// The first of a thread's two rows.
struct Row {
  int item;
  int head;
  int query;
};

// Fills in which queries a ticket stands for. Tickets are counted from the end, so that the one section that
// may be short comes first.
template <class Config>
__device__ __forceinline__ Work queries_of(const Parameters& parameters, int ticket) {
  const Schedule& schedule = parameters.schedule;
  const auto item_heads = static_cast<uint32_t>(parameters.problem.q_heads);
  const uint32_t all_heads = static_cast<uint32_t>(parameters.problem.batch) * item_heads;
  const uint32_t from_end = schedule.tiles - 1 - ticket;
  const uint32_t first_head =
      from_end / (schedule.section_heads * schedule.query_tiles) * schedule.section_heads;
  const uint32_t heads = min(all_heads - first_head, schedule.section_heads);
  const uint32_t in_section = from_end - first_head * schedule.query_tiles;
  const uint32_t head = all_heads - 1 - (first_head + in_section % heads);
  return {.item = static_cast<int>(head / item_heads),
          .head = static_cast<int>(head % item_heads),
          .first_query = static_cast<int>(in_section / heads) * Config::kRows - schedule.rows_before_first};
}

// The words of one of Longformer's bitmaps that hold the work's rows, one to a lane.
template <class Config>
__device__ __forceinline__ uint32_t bits_of_rows(const uint32_t* bitmap, const Work& work) {
  const int word = threadIdx.x % kWarpSize % (Config::kRows / 32);
  return bitmap[max(work.first_query / 32 + word, 0)];
}

// A whole warp calls it.
template <class Config>
__device__ __forceinline__ Work work_of(const Parameters& parameters, int ticket) {
  if (ticket >= parameters.schedule.tiles) return {};
  const AttentionProblem& problem = parameters.problem;
  Work work = queries_of<Config>(parameters, ticket);

  const KeyPattern pattern = problem.pattern(work.item);
  work.first_shift = static_cast<int>(pattern.first_shift);
  work.last_shift = static_cast<int>(pattern.last_shift);
  work.key_count = static_cast<int>(pattern.key_count);
  work.validity = validity(problem, pattern);
  Range keys = pattern.keys_of_any(
      {greater(work.first_query, 0), lesser(work.first_query + Config::kRows, problem.q_len)});

  if constexpr (Config::kLongformer) {
    const int globals = parameters.tokens.global_count(work.item);
    if (__all_sync(kAllLanes, bits_of_rows<Config>(parameters.tokens.special(work.item), work) == ~0U))
      keys = {};
    if (!parameters.tokens.is_valid(work.item)) work.validity = NAN;
    work.globals = keys.empty() ? 0 : globals;
  }

  // A mask's boxes must start on 16 bytes, and dropout wants whole tiles.
  constexpr int kAlignment = Config::kGeneral ? Config::kKeys : 16;
  // Queries that see nothing take one step past the last key, on zeros.
  const int band_start =
      static_cast<int>(keys.empty() ? problem.k_len + kAlignment - 1 : keys.begin) & -kAlignment;
  work.first_key = band_start - static_cast<int>(round_up(work.globals, kPieceKeys));
  int band_end = static_cast<int>(keys.end);
  if constexpr (Config::kStaggered) {
    // The longest walk is that of the last warpgroup that skips nothing.
    work.clipped_pieces =
        (max(band_start - work.first_query - work.first_shift, 0) + kPieceKeys - 1) / kPieceKeys;
    const int rows = min(work.clipped_pieces + 1, Config::kGroups) * kGroupRows;
    band_end = min(band_end, work.first_query + rows + work.last_shift);
  }
  work.steps = keys.empty() ? 1 : (band_end - work.first_key + Config::kKeys - 1) / Config::kKeys;
  return work;
}

}  // namespace seqkern::cuda::hopper::forward
