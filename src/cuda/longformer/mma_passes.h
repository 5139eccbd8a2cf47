// The launches of Longformer's passes on the Ampere and plain paths. All of them are deterministic.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/attention/backward_stages.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/longformer/passes.h"

namespace seqkern::cuda::longformer {

template <class Problem>
bool fits_ampere(const Problem& problem) {
  return mma::fits_ampere_tiles(problem) && problem.head_dim <= kMostChannels;
}

template <class Problem>
CudaPath mma_path_for(const Problem& problem, CudaPath cap) {
  return fits_ampere(problem) ? std::min(cap, CudaPath::kAmpere) : CudaPath::kPlain;
}

inline TokenPass band_pass(const AttentionInputs& ordinary, const TokenIndex& index, bool visits_globals) {
  return {.index = index,
          .is_ordinary = true,
          .visits_tokens = true,
          .visits_globals = visits_globals,
          .reach = static_cast<int>(lesser(ordinary.visibility.left, index.length))};
}

inline TokenPass gathered_pass(const TokenIndex& index, bool is_ordinary, bool compact_q) {
  return {.index = index,
          .is_ordinary = is_ordinary,
          .gathers_rows = true,
          .visits_tokens = true,
          .reach = index.length,
          .compact_q = compact_q};
}

void launch(const Queue& queue, const mma::Variant& variant, const mma::ForwardParameters& parameters,
            const TokenPass& pass);
void launch(const Queue& queue, const mma::Variant& variant, const mma::BackwardParameters& parameters,
            const TokenPass& pass);

// Fills in problem.refined_terms for the pass's rows, for a backward on `path`.
void refine_terms(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                  const TokenPass& pass, int64_t most_rows);

inline Schedule token_schedule(const AttentionInputs& inputs, const mma::Variant& variant, int64_t rows) {
  return Schedule::dense(inputs.batch, inputs.q_heads, ceil_div(rows, variant.tiling().rows()));
}

// Runs a pass whose rows are all tokens.
template <class Parameters>
void launch_over_tokens(const Queue& queue, mma::Pass kind, CudaPath path, Parameters parameters,
                        const TokenPass& pass) {
  const AttentionInputs& inputs = parameters.problem;
  const mma::Variant variant = mma::variant_of(kind, path, inputs);
  parameters.blocks =
      mma::blocks_of(variant, inputs, token_schedule(inputs, variant, inputs.k_len), inputs.head_dim);
  launch(queue, variant, parameters, pass);
}

// A pass whose rows are the global tokens: one wave of blocks, with slots for the results of each.
class GatheredPass {
 public:
  GatheredPass(mma::Pass kind, CudaPath path, const AttentionInputs& inputs, const DeviceInfo& device,
               std::byte* workspace = nullptr);

  size_t workspace_size() const { return workspace_size_; }

  void run(const Queue& queue, mma::ForwardParameters parameters, const TokenPass& pass) const;
  void run(const Queue& queue, mma::BackwardParameters parameters, const TokenPass& pass) const;

 private:
  mma::Variant variant_;
  mma::Blocks blocks_;
  mma::SplitResults splits_{};
  float* dv_slots_ = nullptr;
  size_t workspace_size_ = 0;
};

// The workspace of a backward holds the queries' terms, and then the slots of a gathered pass.
struct BackwardPlan {
  WorkspaceCarver carver;
  QueryTerms<float>* terms;
  mma::BackwardParameters parameters;

  explicit BackwardPlan(const AttentionBackwardProblem& problem, std::byte* workspace = nullptr)
      : carver(workspace), terms(take_terms(carver, problem)), parameters{problem, score_rule_of(problem),
                                                                          {},      terms,
                                                                          {},      {},
                                                                          {}} {}
};

}  // namespace seqkern::cuda::longformer
