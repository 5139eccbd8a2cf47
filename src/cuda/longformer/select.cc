#include "cuda/longformer/select.h"

#include <type_traits>

#include "cuda/attention/backward_stages.h"
#include "cuda/attention/select.h"
#include "cuda/longformer/global_rows.h"
#include "cuda/longformer/mma_passes.h"
#include "cuda/longformer/ordinary_rows.h"

namespace seqkern::cuda {
namespace {

// The workspace holds the token index, a backward's refined rows and perhaps its dense dout, and what the
// global and the ordinary rows need.
template <class Problem>
class Stages {
 public:
  explicit Stages(const Problem& given, std::byte* workspace = nullptr)
      : problem_(given),
        workspace_(workspace),
        carver_(workspace),
        index_(TokenIndex::take(carver_, given.ordinary.batch, given.ordinary.k_len)) {
    if constexpr (std::is_same_v<Problem, LongformerBackwardProblem>) {
      dense_dout_ = dense_dout_for(problem_.ordinary, carver_);
      problem_.global.dout = problem_.ordinary.dout;
      problem_.global.refined_terms = problem_.ordinary.refined_terms = take_terms(carver_, given.ordinary);
    }
  }

  const auto& ordinary() const { return problem_.ordinary; }

  size_t workspace_size(size_t of_family, const DeviceInfo& device) const {
    return carver_.size() + global_rows_workspace_size(problem_, device) + of_family;
  }

  template <class Launcher>
  void launch(const Queue& queue, CudaPath path, Launcher family) const {
    build_token_index(queue, problem_.roles, problem_.ordinary.batch, index_);
    if (dense_dout_) dense_dout_->write(queue);
    if constexpr (std::is_same_v<Problem, LongformerBackwardProblem>) refine(queue, path);
    std::byte* for_global_rows = workspace_ + carver_.size();
    family(queue, problem_.ordinary, index_, companion_for(queue, path, problem_, index_, for_global_rows),
           for_global_rows + global_rows_workspace_size(problem_, queue.device));
    launch_global_rows(queue, path, problem_, index_, for_global_rows);
  }

 private:
  // The first pass takes the global rows for empty, and so the second comes after it.
  void refine(const Queue& queue, CudaPath path) const {
    using namespace longformer;
    refine_terms(queue, path, problem_.ordinary, band_pass(problem_.ordinary, index_, true), index_.length);
    if (!problem_.roles.is_global) return;
    refine_terms(queue, mma_path_for(problem_.global, path), problem_.global,
                 gathered_pass(index_, false, problem_.roles.compact_global_q),
                 clamped(problem_.roles.global_q_rows, 1, index_.length));
  }

  Problem problem_;
  std::byte* workspace_;
  WorkspaceCarver carver_;
  TokenIndex index_;
  std::optional<DenseCopy> dense_dout_;
};

// kOffer is a family's function that returns a RowsCandidate.
template <CudaPath kPath, auto kOffer>
struct Family {
  template <class Problem>
  static Candidate<Problem> offer_for(const Stages<Problem>& stages, const DeviceInfo& device,
                                      CudaPath path) {
    if (kPath > path) return std::nullopt;
    const auto rows = kOffer(stages.ordinary(), device);
    if (!rows) return std::nullopt;
    return offer<Problem, launch<Problem>>(rows->name, stages.workspace_size(rows->workspace_size, device));
  }

  template <class Problem>
  static void launch(const Queue& queue, const Problem& problem, std::byte* workspace) {
    const Stages stages(problem, workspace);
    stages.launch(queue, kPath, kOffer(stages.ordinary(), queue.device).value().launch);
  }
};

// The last family takes everything.
template <class... Families, class Problem>
Kernel<Problem> first_offer(const char* operator_name, const Problem& problem, const DeviceInfo& device,
                            CudaPath path) {
  check_support(operator_name, problem.ordinary);
  const Stages stages(problem);
  Candidate<Problem> kernel;
  ((kernel = Families::offer_for(stages, device, path)) || ...);
  return kernel.value();
}

}  // namespace

Kernel<LongformerProblem> select_kernel(const LongformerProblem& problem, const DeviceInfo& device,
                                        CudaPath path) {
  return first_offer<Family<CudaPath::kHopper, hopper_longformer>,
                     Family<CudaPath::kAmpere, ampere_longformer>,
                     Family<CudaPath::kPlain, plain_longformer>>("longformer_attention", problem, device,
                                                                 path);
}

Kernel<LongformerBackwardProblem> select_kernel(const LongformerBackwardProblem& problem,
                                                const DeviceInfo& device, CudaPath path) {
  return first_offer<Family<CudaPath::kHopper, hopper_longformer_backward>,
                     Family<CudaPath::kAmpere, ampere_longformer_backward>,
                     Family<CudaPath::kPlain, plain_longformer_backward>>("longformer_attention_backward",
                                                                          problem, device, path);
}

}  // namespace seqkern::cuda
