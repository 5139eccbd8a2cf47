// The backward's workspace and its sequence of passes.
#include <optional>
#include <span>

#include "cuda/attention/backward_stages.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/round_gradient.h"
#include "cuda/runtime.h"

namespace seqkern::cuda {
namespace mma {
namespace {

// What the passes need besides the problem.
class Preparation {
 public:
  Preparation(const AttentionBackwardProblem& problem, bool sums_dq, std::byte* workspace = nullptr)
      : parameters_{problem, scaling_of(problem), {}, {}, {}, {}, {}}, carver_(workspace) {
    terms_ = take_terms(carver_, problem);
    parameters_.terms = terms_;
    if (problem.channel_scale) {
      scaled_q_.emplace(carver_, problem.q,
                        DenseCopy::Shape{problem.batch, problem.q_heads, problem.q_len, problem.head_dim},
                        DType::kF32);
    }
    if (sums_dq) {
      const size_t before = carver_.size();
      parameters_.dq_sums =
          GradientSums::take(carver_, problem.batch, problem.q_heads, problem.q_len, problem.head_dim);
      parameters_.dq_sums.by_register = true;
      if (workspace) zeros_ = {workspace + before, carver_.size() - before};
    }
  }

  size_t workspace_size() const { return carver_.size(); }

  BackwardParameters launch(const Queue& queue, CudaPath path) const {
    BackwardParameters parameters = parameters_;
    AttentionBackwardProblem& problem = parameters.problem;
    if (!zeros_.empty())
      check(cudaMemsetAsync(zeros_.data(), 0, zeros_.size(), queue.stream), "clearing a workspace");
    refine_terms(queue, path, problem);
    launch_query_terms(queue, problem, terms_);
    if (scaled_q_) {
      scaled_q_->write(queue, problem.channel_scale);
      problem.q = scaled_q_->view();
    }
    return parameters;
  }

 private:
  BackwardParameters parameters_;
  WorkspaceCarver carver_;
  QueryTerms<float>* terms_;
  std::optional<DenseCopy> scaled_q_;
  std::span<std::byte> zeros_;
};

void launch_pass(const Queue& queue, const Variant& variant, const Work& work,
                 BackwardParameters parameters) {
  parameters.work = work;
  with_format(variant.format,
              [&](auto format) { launch_backward<decltype(format)::value>(queue, variant, parameters); });
}

void launch_two_passes(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                       const int* condition, std::byte* workspace) {
  if (!problem.dq && !problem.dk && !problem.dv) return;
  BackwardParameters parameters = Preparation(problem, false, workspace).launch(queue, path);
  parameters.condition = condition;
  if (problem.dk || problem.dv) {
    const Variant variant = variant_of(Pass::kKeyGradient, path, problem);
    const int64_t channels = greater(problem.dk ? problem.head_dim : 0, problem.dv ? problem.value_dim : 0);
    launch_pass(queue, variant, work_of(variant, problem, problem.kv_batch, problem.k_len, channels),
                parameters);
  }
  if (problem.dq) {
    const Variant variant = variant_of(Pass::kQueryGradient, path, problem);
    const int64_t rows = problem.group_size() * problem.q_len;
    launch_pass(queue, variant, work_of(variant, problem, problem.batch, rows, problem.head_dim), parameters);
  }
}

template <CudaPath kPath>
void run_two_passes(const Queue& queue, const AttentionBackwardProblem& problem, std::byte* workspace) {
  launch_two_passes(queue, kPath, problem, nullptr, workspace);
}

bool can_run_one_pass(const AttentionBackwardProblem& problem, const DeviceInfo& device) {
  const Variant variant = variant_of(Pass::kAllGradients, CudaPath::kAmpere, problem);
  return !problem.deterministic && problem.dq && (problem.dk || problem.dv) && problem.dtype != DType::kF32 &&
         variant.channels <= 128 && variant.shared_memory() <= static_cast<size_t>(device.shared_memory);
}

void run_one_pass(const Queue& queue, const AttentionBackwardProblem& problem, std::byte* workspace) {
  const BackwardParameters parameters =
      Preparation(problem, true, workspace).launch(queue, CudaPath::kAmpere);
  const Variant variant = variant_of(Pass::kAllGradients, CudaPath::kAmpere, problem);
  launch_pass(queue, variant, work_of(variant, problem, problem.kv_batch, problem.k_len, problem.head_dim),
              parameters);
  round_query_gradient(queue, parameters.dq_sums, problem);
}

}  // namespace
}  // namespace mma

Candidate<AttentionBackwardProblem> ampere_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device) {
  if (!mma::fits_ampere_tiles(problem)) return std::nullopt;
  if (mma::can_run_one_pass(problem, device)) {
    return offer<AttentionBackwardProblem, mma::run_one_pass>(
        "ampere", mma::Preparation(problem, true).workspace_size());
  }
  return offer<AttentionBackwardProblem, mma::run_two_passes<CudaPath::kAmpere>>(
      "ampere_two_pass", mma::Preparation(problem, false).workspace_size());
}

Candidate<AttentionBackwardProblem> plain_attention_backward(const AttentionBackwardProblem& problem,
                                                             const DeviceInfo& /*device*/) {
  return offer<AttentionBackwardProblem, mma::run_two_passes<CudaPath::kPlain>>(
      "plain", mma::Preparation(problem, false).workspace_size());
}

void redo_coarse_backward(const Queue& queue, const AttentionBackwardProblem& problem, const int* findings,
                          std::byte* workspace) {
  mma::launch_two_passes(queue, CudaPath::kPlain, problem, findings, workspace);
}

size_t mask_gradient_workspace_size(const AttentionBackwardProblem& problem) {
  return mma::Preparation(problem, false).workspace_size();
}

void launch_mask_gradient(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                          std::byte* workspace) {
  if (!mma::fits_ampere_tiles(problem)) path = CudaPath::kPlain;
  const mma::Variant variant = mma::variant_of(mma::Pass::kMaskGradient, path, problem);
  const auto blocks = [](int64_t stride, int64_t size, int64_t step) {
    return Divisor(stride == 0 ? 1 : ceil_div(size, step));
  };
  const HeadsView& dmask = problem.dmask;
  const mma::Work work{.slices = blocks(dmask.channel_stride, problem.k_len, variant.tiling().columns),
                       .tiles = blocks(dmask.token_stride, problem.q_len, variant.tiling().rows()),
                       .heads = blocks(dmask.head_stride, problem.q_heads, 1),
                       .splits = Divisor(),
                       .items = dmask.batch_stride == 0 ? 1 : problem.batch,
                       .group = Divisor(problem.group_size())};
  mma::launch_pass(queue, variant, work, mma::Preparation(problem, false, workspace).launch(queue, path));
}

}  // namespace seqkern::cuda
