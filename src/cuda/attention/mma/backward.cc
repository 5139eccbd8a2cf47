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
  Preparation(const AttentionBackwardProblem& problem, CudaPath path, bool sums_dq,
              std::byte* workspace = nullptr)
      : parameters_{problem, score_rule_of(problem), {}, {}, {}, {}, {}},
        path_(path),
        carver_(workspace),
        scheduler_(problem, carver_),
        refining_(refining_schedule(scheduler_, path, problem)),
        terms_(take_terms(carver_, problem)) {
    parameters_.terms = terms_;
    if (problem.channel_scale) scaled_q_.emplace(carver_, problem, problem.q, problem.head_dim, DType::kF32);
    if (sums_dq) {
      const size_t before = carver_.size();
      parameters_.dq_sums =
          GradientSums::take(carver_, GradientSums::strips_of_queries(problem), problem.head_dim);
      parameters_.dq_sums.by_register = true;
      if (workspace) zeros_ = {workspace + before, carver_.size() - before};
    }
  }

  // For the passes' own schedules, before the launch.
  Scheduler& scheduler() { return scheduler_; }

  size_t workspace_size() const { return carver_.size(); }

  BackwardParameters launch(const Queue& queue) const {
    BackwardParameters parameters = parameters_;
    AttentionBackwardProblem& problem = parameters.problem;
    if (!zeros_.empty())
      check(cudaMemsetAsync(zeros_.data(), 0, zeros_.size(), queue.stream), "clearing a workspace");
    scheduler_.launch(queue);
    refine_terms(queue, path_, problem, refining_);
    launch_query_terms(queue, problem, terms_);
    if (scaled_q_) {
      scaled_q_->write(queue, problem.channel_scale);
      problem.q = scaled_q_->view();
    }
    return parameters;
  }

 private:
  BackwardParameters parameters_;
  CudaPath path_;
  WorkspaceCarver carver_;
  Scheduler scheduler_;
  Schedule refining_;
  QueryTerms<float>* terms_;
  std::optional<DenseCopy> scaled_q_;
  std::span<std::byte> zeros_;
};

void launch_pass(const Queue& queue, const Variant& variant, const Blocks& blocks,
                 BackwardParameters parameters) {
  parameters.blocks = blocks;
  with_format(variant.format,
              [&](auto format) { launch_backward<decltype(format)::value>(queue, variant, parameters); });
}

struct TwoPasses {
  Preparation preparation;
  Variant for_keys;
  Variant for_queries;
  Blocks key_blocks;
  Blocks query_blocks;

  TwoPasses(const AttentionBackwardProblem& problem, CudaPath path, std::byte* workspace = nullptr)
      : preparation(problem, path, false, workspace),
        for_keys(variant_of(Pass::kKeyGradient, path, problem)),
        for_queries(variant_of(Pass::kQueryGradient, path, problem)),
        key_blocks(blocks_of(for_keys, problem, preparation.scheduler(), Side::kKeys,
                             greater(problem.dk ? problem.head_dim : 0, problem.dv ? problem.value_dim : 0))),
        query_blocks(
            blocks_of(for_queries, problem, preparation.scheduler(), Side::kQueries, problem.head_dim)) {}
};

void launch_two_passes(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                       const int* condition, std::byte* workspace) {
  if (!problem.dq && !problem.dk && !problem.dv && !problem.dsinks) return;
  const TwoPasses passes(problem, path, workspace);
  BackwardParameters parameters = passes.preparation.launch(queue);
  parameters.condition = condition;
  if (problem.dk || problem.dv) launch_pass(queue, passes.for_keys, passes.key_blocks, parameters);
  if (problem.dq) launch_pass(queue, passes.for_queries, passes.query_blocks, parameters);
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

struct OnePass {
  Preparation preparation;
  Variant variant;
  Blocks blocks;
  Schedule rounding;

  explicit OnePass(const AttentionBackwardProblem& problem, std::byte* workspace = nullptr)
      : preparation(problem, CudaPath::kAmpere, true, workspace),
        variant(variant_of(Pass::kAllGradients, CudaPath::kAmpere, problem)),
        blocks(blocks_of(variant, problem, preparation.scheduler(), Side::kKeys, problem.head_dim)),
        rounding(rounding_schedule(preparation.scheduler(), problem, Side::kQueries)) {}
};

void run_one_pass(const Queue& queue, const AttentionBackwardProblem& problem, std::byte* workspace) {
  const OnePass pass(problem, workspace);
  const BackwardParameters parameters = pass.preparation.launch(queue);
  launch_pass(queue, pass.variant, pass.blocks, parameters);
  round_gradient(queue, problem, Side::kQueries, pass.rounding, parameters.dq_sums, problem.dq);
}

}  // namespace
}  // namespace mma

Candidate<AttentionBackwardProblem> ampere_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device) {
  if (!mma::fits_ampere_tiles(problem)) return std::nullopt;
  if (mma::can_run_one_pass(problem, device)) {
    return offer<AttentionBackwardProblem, mma::run_one_pass>(
        "ampere", mma::OnePass(problem).preparation.workspace_size());
  }
  return offer<AttentionBackwardProblem, mma::run_two_passes<CudaPath::kAmpere>>(
      "ampere_two_pass", mma::TwoPasses(problem, CudaPath::kAmpere).preparation.workspace_size());
}

Candidate<AttentionBackwardProblem> plain_attention_backward(const AttentionBackwardProblem& problem,
                                                             const DeviceInfo& /*device*/) {
  return offer<AttentionBackwardProblem, mma::run_two_passes<CudaPath::kPlain>>(
      "plain", mma::TwoPasses(problem, CudaPath::kPlain).preparation.workspace_size());
}

void redo_coarse_backward(const Queue& queue, const AttentionBackwardProblem& problem, const int* findings,
                          std::byte* workspace) {
  mma::launch_two_passes(queue, CudaPath::kPlain, problem, findings, workspace);
}

size_t mask_gradient_workspace_size(const AttentionBackwardProblem& problem) {
  return mma::Preparation(problem, CudaPath::kPlain, false).workspace_size();
}

void launch_mask_gradient(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                          std::byte* workspace) {
  if (!mma::fits_ampere_tiles(problem)) path = CudaPath::kPlain;
  const mma::Variant variant = mma::variant_of(mma::Pass::kMaskGradient, path, problem);
  const auto count = [](int64_t stride, int64_t size, int64_t step) {
    return stride == 0 ? 1 : ceil_div(size, step);
  };
  const HeadsView& dmask = problem.dmask;
  const mma::Blocks blocks{Schedule::dense(count(dmask.batch_stride, problem.batch, 1),
                                           count(dmask.head_stride, problem.q_heads, 1),
                                           count(dmask.token_stride, problem.q_len, variant.tiling().rows())),
                           Divisor(count(dmask.channel_stride, problem.k_len, variant.tiling().columns)),
                           Divisor(problem.group_size())};
  mma::launch_pass(queue, variant, blocks, mma::Preparation(problem, path, false, workspace).launch(queue));
}

}  // namespace seqkern::cuda
