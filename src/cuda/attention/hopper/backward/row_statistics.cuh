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
                                                 const AttentionBackwardProblem& problem, int index,
                                                 int origin, int head, int query, float lse,
                                                 const Terms& terms) {
  TileStatistics& tile = statistics.tile_of(index, origin, head, query);
  const int row = query % StepStatistics::kRows;
  tile.log_sum[row] = terms.log_sum;
  tile.delta[row] = terms.delta;
  tile.shift[row] = terms.shift;
  if (Refinement(problem).is_coarse(lse)) report(statistics, mma::kHasCoarseRows);
}

}  // namespace seqkern::cuda::hopper::backward
