// Kernels for plain problems (gpu::is_plain) on aligned tensors whose rows fit in a warp's registers. The
// general kernels' set-up would cost such rows more than their arithmetic.
#pragma once

#include "backend/softmax_problem.h"
#include "cuda/candidate.h"

namespace seqkern::cuda::softmax {

// Rows of at most 32 whole vectors.
template <class Problem>
Candidate<Problem> short_rows(const Problem& problem);

// Dense tensors, in which a few slabs of (axis, inner dimensions) fit in shared memory.
template <class Problem>
Candidate<Problem> slabs(const Problem& problem);

}  // namespace seqkern::cuda::softmax
