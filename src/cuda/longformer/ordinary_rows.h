// Longformer's ordinary rows on the Ampere and plain paths.
#pragma once

#include "cuda/longformer/family.h"

namespace seqkern::cuda {

RowsCandidate<AttentionProblem> ampere_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionProblem> plain_longformer(const AttentionProblem& ordinary, const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> ampere_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device);
RowsCandidate<AttentionBackwardProblem> plain_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                  const DeviceInfo& device);

}  // namespace seqkern::cuda
