// A tile of queries, and the tiles of keys that it visits.
#pragma once

#include <climits>

#include "cuda/attention/hopper/forward/config.cuh"
#include "cuda/attention/hopper/forward/parameters.h"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/scores.cuh"

namespace seqkern::cuda::hopper::forward {

// The first of a thread's two rows.
struct Row {
  int item;
  int head;
  int query;
};

// The dispatcher works it out and passes it on with the queries. Keys have the coordinates of their window,
// in the shifts too.
struct alignas(16) Work {
  int head;
  int first_query;
  int steps;  // At least one, or 0 when no work is left.
  int first_key;
  int first_shift;  // These three as in KeyPattern.
  int last_shift;
  int key_count;
  float validity;
  Window queries;
  Window keys;
  int item;  // For the mask and dropout.
  float sink;
};

// Where a warp's results go, in the coordinates of the window. Rows before the first query stay negative.
struct Destination {
  Row first_row;
  float validity;
  float sink;

  // The shuffles let it stay in uniform registers, as no others are spare.
  __device__ __forceinline__ static Destination of(const Work& work, int warp_row) {
    const auto uniform = [](auto value) { return __shfl_sync(kAllLanes, value, 0); };
    const int query = work.first_query + warp_row;
    return {{uniform(work.queries.batch), uniform(work.head),
             uniform(query < 0 ? query : query + work.queries.shift)},
            uniform(work.validity),
            uniform(work.sink)};
  }

  __device__ __forceinline__ Row own_row() const {
    return {first_row.item, first_row.head,
            first_row.query + static_cast<int>(thread_in_branch() % kWarpSize / 4)};
  }
};

// What a ticket stands for.
template <class Config>
struct QueryTile {
  static constexpr bool kMayPack = Config::Walk::kMayPack;

  cuda::Work place;
  Span sequence;
  int first_query;

  __device__ __forceinline__ QueryTile(const Parameters& parameters, const cuda::Work& work)
      : place(work), sequence(parameters.schedule.sequence<kMayPack>(work.item, parameters.problem)) {
    // They are read, and so must lie within the tensor if it is packed.
    const int idle_rows = min(place.tiles * Config::kRows - sequence.q_len,
                              kMayPack && parameters.problem.packing ? sequence.q_origin : INT_MAX);
    first_query =
        place.tile_from_end() * Config::kRows - (parameters.idles_first ? idle_rows & -kGroupRows : 0);
  }

  __device__ __forceinline__ Range visible_keys() const {
    return sequence.pattern().keys_of_any(
        {max(first_query, 0), min(first_query + Config::kRows, sequence.q_len)});
  }

  // Without keys, it takes one step past the last, on zeros.
  __device__ __forceinline__ Work work_over(Range keys, const AttentionInputs& inputs) const {
    // Dropout draws for 16 keys at a time.
    constexpr int kAlignment = Config::kHasNotes || Config::kGeneral ? Config::kKeys : 16;
    const Window window = kMayPack ? Window::of_keys(inputs, sequence) : Window{sequence.index, 0};
    const int start =
        static_cast<int>(keys.empty() ? inputs.k_len + kAlignment - 1 : keys.begin) & -kAlignment;
    const int tiles =
        keys.empty() ? 1 : (static_cast<int>(keys.end) - start + Config::kKeys - 1) / Config::kKeys;
    return {.head = place.head,
            .first_query = first_query,
            .steps = tiles,
            .first_key = start + window.shift,
            .first_shift = sequence.first_shift + window.shift,
            .last_shift = sequence.last_shift + window.shift,
            .key_count = sequence.key_count + window.shift,
            .validity = validity(inputs, sequence.valid),
            .queries = kMayPack ? Window::of_queries(inputs, sequence) : window,
            .keys = window,
            .item = sequence.index};
  }
};

}  // namespace seqkern::cuda::hopper::forward
