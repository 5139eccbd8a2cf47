// The grid of a forward whose blocks may share the keys of the same queries, and their slots.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/attention/mma/parameters.h"

namespace seqkern::cuda::mma {

// Blocks run in waves. A wave takes time in proportion to its blocks, once they saturate the device.
struct Waves {
  static constexpr int64_t kTilesPerMerge = 2;

  int64_t most_blocks;
  int64_t saturating_blocks;
  int64_t blocks_per_round;  // The multiprocessors, if the busiest of them sets a wave's time, or else 1.
  int64_t tiles_per_start;   // What a block's start and end cost, in tiles of keys.

  // The count up to `most` that ends soonest, where one split would take `blocks` of `tiles` each.
  int best_split_count(int64_t blocks, int64_t tiles, int64_t most) const {
    constexpr int64_t kMostWaves = 4;
    const auto time = [&](int64_t count) {
      return time_per_tile(blocks * count) * (ceil_div(tiles, count) + tiles_per_start) +
             (count > 1 ? kTilesPerMerge * saturating_blocks : 0);
    };
    most = lesser(lesser(most, tiles), kMostWaves * most_blocks / blocks);
    int best = 1;
    for (int count = 2; count <= most; ++count) {
      if (time(count) < time(best)) best = count;
    }
    return best;
  }

  int64_t time_per_tile(int64_t blocks) const {
    const int64_t last = blocks % most_blocks;
    return blocks - last + (last > 0 ? greater(round_up(last, blocks_per_round), saturating_blocks) : 0);
  }
};

struct BlockShape {
  int rows;
  int columns;
  int slices;
  bool streams;  // It has few rows, and waits for memory.
  Waves waves;
  bool finds_own_jobs = false;  // Its kernel calls find_own.
  int most_cluster_blocks = 1;  // That can merge their splits by themselves.
};

// What find_own of few_sequences.cuh needs.
struct FewSequences {
  int tiles = 0;  // Of each sequence's queries. 0 where the schedule has the works.
  int works = 1;  // These two are a Cut's splits and fewest_keys.
  int fewest_keys = 1;
};

class SplitPlan {
 public:
  SplitPlan(const AttentionProblem& problem, const BlockShape& shape, std::byte* workspace = nullptr);

  const ForwardParameters& parameters() const { return parameters_; }
  const FewSequences& few() const { return few_; }
  size_t workspace_size() const { return carver_.size(); }
  int cluster_blocks() const { return cluster_blocks_; }
  bool may_split() const { return parameters_.splits.count > 1; }

  // launch_blocks() queues the family's kernel.
  template <class Launch>
  void run(const Queue& queue, Launch launch_blocks) const {
    scheduler_.launch(queue);
    launch_blocks();
    if (may_split()) launch_merge(queue);
  }

 private:
  void launch_merge(const Queue& queue) const;

  FewSequences few_;
  WorkspaceCarver carver_;
  Scheduler scheduler_;
  int tile_rows_;
  int cluster_blocks_ = 1;
  ForwardParameters parameters_;
};

void launch_byte_forward(const Queue& queue, const Variant& variant, const SplitPlan& plan);

}  // namespace seqkern::cuda::mma
