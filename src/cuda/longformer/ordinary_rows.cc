#include "cuda/longformer/ordinary_rows.h"

#include "cuda/longformer/mma_passes.h"

namespace seqkern::cuda {
namespace longformer {
namespace {

using mma::Pass;

template <CudaPath kPath>
void run_ordinary_forward(const Queue& queue, const AttentionProblem& problem, const TokenIndex& index,
                          const Companion& /*companion*/, std::byte* /*workspace*/) {
  launch_over_tokens(queue, Pass::kForward, kPath,
                     mma::ForwardParameters{problem, score_rule_of(problem), {}, {}},
                     band_pass(problem, index, true));
}

template <CudaPath kPath>
void run_ordinary_backward(const Queue& queue, const AttentionBackwardProblem& problem,
                           const TokenIndex& index, const Companion& /*companion*/, std::byte* workspace) {
  if (!problem.dq && !problem.dk && !problem.dv) return;
  const BackwardPlan plan(problem, workspace);
  mma::launch_query_terms(queue, problem, plan.terms);
  if (problem.dq)
    launch_over_tokens(queue, Pass::kQueryGradient, kPath, plan.parameters, band_pass(problem, index, true));
  if (problem.dk || problem.dv) {
    launch_over_tokens(queue, Pass::kKeyGradient, kPath, plan.parameters, band_pass(problem, index, false));
    GatheredPass(Pass::kKeyGradient, kPath, problem, queue.device, workspace + plan.carver.size())
        .run(queue, plan.parameters, gathered_pass(index, true, false));
  }
}

template <CudaPath kPath>
RowsKernel<AttentionBackwardProblem> ordinary_backward(const AttentionBackwardProblem& problem,
                                                       const DeviceInfo& device) {
  return {cuda_path_name(kPath).data(),
          BackwardPlan(problem).carver.size() +
              GatheredPass(Pass::kKeyGradient, kPath, problem, device).workspace_size(),
          run_ordinary_backward<kPath>};
}

}  // namespace
}  // namespace longformer

RowsCandidate<AttentionProblem> ampere_longformer(const AttentionProblem& ordinary,
                                                  const DeviceInfo& /*device*/) {
  if (!longformer::fits_ampere(ordinary)) return std::nullopt;
  return {{"ampere", 0, longformer::run_ordinary_forward<CudaPath::kAmpere>}};
}

RowsCandidate<AttentionProblem> plain_longformer(const AttentionProblem& /*ordinary*/,
                                                 const DeviceInfo& /*device*/) {
  return {{"plain", 0, longformer::run_ordinary_forward<CudaPath::kPlain>}};
}

RowsCandidate<AttentionBackwardProblem> ampere_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& device) {
  if (!longformer::fits_ampere(ordinary)) return std::nullopt;
  return longformer::ordinary_backward<CudaPath::kAmpere>(ordinary, device);
}

RowsCandidate<AttentionBackwardProblem> plain_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                  const DeviceInfo& device) {
  return longformer::ordinary_backward<CudaPath::kPlain>(ordinary, device);
}

}  // namespace seqkern::cuda
