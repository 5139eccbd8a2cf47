#pragma once

#include "cuda/attention/hopper/backward/row_statistics.h"
#include "cuda/attention/mma/parameters.h"
#include "cuda/attention/query_terms.cuh"

namespace seqkern::cuda::hopper::backward {

// Looking first spares a long queue of atomics where many rows are padding.
__device__ __forceinline__ void report(const RowStatistics& statistics, int finding) {
  if ((__ldcg(statistics.findings) & finding) == 0) atomicOr(statistics.findings, finding);
}

__device__ __forceinline__ void write_statistics(const RowStatistics& statistics,
                                                 const AttentionBackwardProblem& problem, int item, int head,
                                                 int query, float lse, const Terms& terms) {
  const bool is_coarse = Refinement(problem).is_coarse(lse);
  const bool is_empty = lse == -INFINITY;
  TileStatistics& tile = statistics.tile_of(item, head, query);
  const int row = query % StepStatistics::kRows;
  tile.log_sum[row] = is_coarse || is_empty ? terms.log_sum : lse * kLog2e;
  tile.delta[row] = terms.delta;
  tile.shift[row] = is_coarse ? terms.shift : 0;
  if (is_coarse) report(statistics, mma::kHasCoarseRows);
}

}  // namespace seqkern::cuda::hopper::backward
