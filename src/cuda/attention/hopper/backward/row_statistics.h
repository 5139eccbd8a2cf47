// Each query's terms, as the main kernel fetches them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/attention_problem.h"
#include "backend/workspace.h"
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
  uint32_t heads;
  uint32_t tiles_per_head;

  static RowStatistics take(WorkspaceCarver& workspace, const AttentionInputs& inputs) {
    const int64_t tiles_per_head = ceil_div(inputs.q_len, StepStatistics::kRows);
    return {workspace.take<TileStatistics>(inputs.batch * inputs.q_heads, tiles_per_head),
            workspace.take<int>(1), static_cast<uint32_t>(inputs.q_heads),
            static_cast<uint32_t>(tiles_per_head)};
  }

  SEQKERN_INLINE TileStatistics& tile_of(uint32_t item, uint32_t head, uint32_t query) const {
    return tiles[(item * heads + head) * tiles_per_head + query / StepStatistics::kRows];
  }
};

// Follows refine_terms. The same kernel clears `zeros`, whole pieces of a workspace, since a pass that both
// reads and writes is faster than two.
void compute_row_statistics(const Queue& queue, const AttentionBackwardProblem& problem,
                            const RowStatistics& statistics, std::span<std::byte> zeros);

}  // namespace seqkern::cuda::hopper::backward
