// Each query's terms, as the main kernel fetches them.
#pragma once

#include <cstdint>

#include "backend/workspace.h"
#include "cuda/attention/span.h"
#include "cuda/device.h"

namespace seqkern::cuda::hopper::backward {

// The QueryTerms of a tile of rows. Rows past the last count as empty.
struct alignas(16) StepStatistics {
  static constexpr int kRows = 64;

  float log_sum[kRows];
  float delta[kRows];
};

// Shared memory has no room for the shifts, which few steps need.
struct TileStatistics : StepStatistics {
  float shift[kRows];
};

struct RowStatistics {
  TileStatistics* tiles;
  int* findings;  // mma::kHasCoarseRows and kHasWildEmptyRows.
  RowRuns<StepStatistics::kRows> runs;

  static RowStatistics take(WorkspaceCarver& workspace, const AttentionInputs& inputs) {
    const auto runs = RowRuns<StepStatistics::kRows>::of(inputs, inputs.batch, inputs.q_heads, inputs.q_len);
    return {workspace.take<TileStatistics>(runs.count), workspace.take<int>(1), runs};
  }

  SEQKERN_INLINE TileStatistics& tile_of(int index, int origin, uint32_t head, uint32_t query) const {
    return tiles[runs.at(runs.first(index, origin), head, query)];
  }
};

struct Arguments;

// Follows refine_terms. The same kernel clears the workspace's zeros and the first sums of dq, since a pass
// that both reads and writes is faster than two.
void compute_row_statistics(const Queue& queue, const Arguments& arguments);

}  // namespace seqkern::cuda::hopper::backward
