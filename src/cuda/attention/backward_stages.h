// What comes before and after any family's backward.
#pragma once

#include <cstddef>
#include <optional>

#include "backend/attention/query_terms.h"
#include "cuda/attention/dense_copy.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// The gradient of a sum arrives broadcast, and should not cost the fast paths. So if dout's channels are not
// adjacent, this points the problem at a copy, which the caller has to write.
std::optional<DenseCopy> dense_dout_for(AttentionBackwardProblem& problem, WorkspaceCarver& carver);

QueryTerms<float>* take_terms(WorkspaceCarver& carver, const AttentionInputs& inputs);

// Before come that copy and room for the refined rows. After come the gradients of the sinks, and of the
// mask and the bias in the workspace that the family is done with.
class BackwardStages {
 public:
  explicit BackwardStages(const AttentionBackwardProblem& problem, std::byte* workspace = nullptr);

  // The problem as a family gets it.
  const AttentionBackwardProblem& problem() const { return problem_; }

  size_t workspace_size(size_t of_family, const DeviceInfo& device) const;

  void launch(const Queue& queue, CudaPath path, Launcher<AttentionBackwardProblem> family) const;

 private:
  AttentionBackwardProblem problem_;
  std::byte* workspace_;
  WorkspaceCarver carver_;
  std::optional<DenseCopy> dense_dout_;
};

}  // namespace seqkern::cuda
