// How a family of kernels offers itself for Longformer's ordinary rows. The back end builds the token index
// before, and computes the global rows after.
#pragma once

#include <cstddef>
#include <optional>

#include "cuda/longformer/companion.h"

namespace seqkern::cuda {

// Writes every row of the problem's results, as if the global rows were padding; a forward may leave anything
// in those. For an item that is not valid all are NaN. The addresses may be better aligned than when the
// launcher was chosen. Only the Hopper family is given a companion.
template <class Problem>
using RowsLauncher = void (*)(const Queue& queue, const Problem& ordinary, const TokenIndex& index,
                              const Companion& companion, std::byte* workspace);

template <class Problem>
struct RowsKernel {
  const char* name;
  size_t workspace_size;
  RowsLauncher<Problem> launch;
};

// Empty if the family cannot serve the problem, which is an AttentionProblem or an AttentionBackwardProblem.
template <class Problem>
using RowsCandidate = std::optional<RowsKernel<Problem>>;

}  // namespace seqkern::cuda
