// What comes before and after any family's backward.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/attention/query_terms.h"
#include "cuda/attention/dense_copy.h"
#include "cuda/candidate.h"

namespace seqkern::cuda {

// The gradient of a sum arrives broadcast, and should not cost the fast paths. So if dout's channels are not
// adjacent, this points the problem at a copy, which the caller has to write.
std::optional<DenseCopy> dense_dout_for(AttentionBackwardProblem& problem, WorkspaceCarver& carver);

QueryTerms<float>* take_terms(WorkspaceCarver& carver, const AttentionInputs& inputs);

// Whether a family gives the distance bias's gradient, or leaves it to a later pass.
enum class BiasGradient : uint8_t { kLeft, kSummed };

// Before come that copy and room for the refined rows. After come the gradients of the sinks, and of the
// mask and the bias in the workspace that the family is done with.
class BackwardStages {
 public:
  explicit BackwardStages(const AttentionBackwardProblem& problem, std::byte* workspace = nullptr);

  // The problem as a family gets it.
  const AttentionBackwardProblem& problem() const { return problem_; }

  // `of_offer` is that of offer_backward.
  size_t workspace_size(size_t of_offer) const { return carver_.size() + of_offer; }

  void launch(const Queue& queue, CudaPath path, Launcher<AttentionBackwardProblem> family,
              BiasGradient bias_gradient) const;

 private:
  AttentionBackwardProblem problem_;
  std::byte* workspace_;
  WorkspaceCarver carver_;
  std::optional<DenseCopy> dense_dout_;
};

// Of the passes that follow a family.
size_t later_passes_size(const AttentionBackwardProblem& problem, const DeviceInfo& device,
                         BiasGradient bias_gradient);

// As run_on_device, with the stages.
void run_backward_on_device(const Backend& backend, Launcher<AttentionBackwardProblem> launcher,
                            BiasGradient bias_gradient, const AttentionBackwardProblem& problem,
                            std::byte* workspace);

template <Launcher<AttentionBackwardProblem> kLauncher, BiasGradient kBiasGradient = BiasGradient::kLeft>
Kernel<AttentionBackwardProblem> offer_backward(const char* name, size_t workspace_size,
                                                const AttentionBackwardProblem& problem,
                                                const DeviceInfo& device) {
  return {name, std::max(workspace_size, later_passes_size(problem, device, kBiasGradient)),
          [](const Backend& backend, const AttentionBackwardProblem& given, std::byte* workspace) {
            run_backward_on_device(backend, kLauncher, kBiasGradient, given, workspace);
          }};
}

}  // namespace seqkern::cuda
