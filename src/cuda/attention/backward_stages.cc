#include "cuda/attention/backward_stages.h"

#include <algorithm>

#include "cuda/attention/hopper/backward.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/sink_gradient.h"

namespace seqkern::cuda {

std::optional<DenseCopy> dense_dout_for(AttentionBackwardProblem& problem, WorkspaceCarver& carver) {
  const bool has_own_rows =
      problem.dout.channel_stride == 1 && (problem.dout.token_stride != 0 || problem.q_len == 1);
  if (has_own_rows || problem.v.channel_stride != 1) return std::nullopt;
  const DenseCopy copy(carver, problem, problem.dout, problem.value_dim, problem.dtype);
  problem.dout = copy.view();
  return copy;
}

QueryTerms<float>* take_terms(WorkspaceCarver& carver, const AttentionInputs& inputs) {
  return carver.take<QueryTerms<float>>(inputs.total_queries(), inputs.q_heads);
}

BackwardStages::BackwardStages(const AttentionBackwardProblem& problem, std::byte* workspace)
    : problem_(problem),
      workspace_(workspace),
      carver_(workspace),
      dense_dout_(dense_dout_for(problem_, carver_)) {
  problem_.refined_terms = take_terms(carver_, problem);
  if (problem.dsinks) problem_.sink_gradients = carver_.take<float>(problem.total_queries(), problem.q_heads);
}

size_t BackwardStages::workspace_size(size_t of_family, const DeviceInfo& device) const {
  return carver_.size() + std::max(of_family, modifier_gradients_size(problem_, device));
}

void BackwardStages::launch(const Queue& queue, CudaPath path,
                            Launcher<AttentionBackwardProblem> family) const {
  if (dense_dout_) dense_dout_->write(queue);
  family(queue, problem_, workspace_ + carver_.size());
  if (problem_.dsinks) sum_sink_gradients(queue, problem_);
  AttentionBackwardProblem rest = problem_;
  if (path == CudaPath::kHopper && hopper_sums_bias_gradient(problem_)) rest.ddistance_bias = {};
  launch_modifier_gradients(queue, path, rest, workspace_ + carver_.size());
}

}  // namespace seqkern::cuda
