#include "cuda/attention/backward_stages.h"

#include "cuda/attention/mma/families.h"
#include "cuda/attention/sink_gradient.h"

namespace seqkern::cuda {
namespace {

AttentionBackwardProblem rest_of(AttentionBackwardProblem problem, BiasGradient bias_gradient) {
  if (bias_gradient == BiasGradient::kSummed) problem.ddistance_bias = {};
  return problem;
}

}  // namespace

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

void BackwardStages::launch(const Queue& queue, CudaPath path, Launcher<AttentionBackwardProblem> family,
                            BiasGradient bias_gradient) const {
  if (dense_dout_) dense_dout_->write(queue);
  family(queue, problem_, workspace_ + carver_.size());
  if (problem_.dsinks) sum_sink_gradients(queue, problem_);
  launch_modifier_gradients(queue, path, rest_of(problem_, bias_gradient), workspace_ + carver_.size());
}

size_t later_passes_size(const AttentionBackwardProblem& problem, const DeviceInfo& device,
                         BiasGradient bias_gradient) {
  return modifier_gradients_size(rest_of(problem, bias_gradient), device);
}

}  // namespace seqkern::cuda
