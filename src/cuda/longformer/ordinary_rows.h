// Longformer's ordinary rows on each path.
#pragma once

#include "cuda/longformer/family.h"

namespace seqkern::cuda {

// These two take what attention's kernels do. The backward needs heads up to 128, and is not deterministic.
RowsCandidate<AttentionProblem> hopper_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> hopper_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device);

RowsCandidate<AttentionProblem> ampere_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionProblem> plain_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> ampere_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> plain_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                  const DeviceInfo& device);

}  // namespace seqkern::cuda
