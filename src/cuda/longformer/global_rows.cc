#include "cuda/longformer/global_rows.h"

#include <algorithm>

#include "cuda/longformer/gathered_rows.h"
#include "cuda/longformer/mma_passes.h"
#include "cuda/longformer/narrow/rows_plan.h"

namespace seqkern::cuda {
namespace {

using namespace longformer;
using hopper::narrow::RowsPlan;
using mma::Pass;

// The mma.sync passes for the global rows, or their dq. Only the device knows which an item needs.
struct GlobalQueries {
  // Each tile of rows reads all keys, so beyond two small tiles a large one is faster.
  static constexpr int kMostForSmall = 32;

  Pass small;
  Pass large;

  size_t workspace_size(const AttentionInputs& global, const DeviceInfo& device) const {
    const auto size_of = [&](Pass kind, CudaPath path) {
      return GatheredPass(kind, path, global, device).workspace_size();
    };
    const size_t plain = size_of(large, CudaPath::kPlain);
    if (global.head_dim > kMostChannels) return plain;
    return std::max({plain, size_of(small, CudaPath::kAmpere), size_of(large, CudaPath::kAmpere)});
  }

  // For the items with at least `fewest` global tokens.
  template <class Parameters>
  void run(const Queue& queue, CudaPath path, const Parameters& parameters, const TokenRoles& roles,
           const TokenIndex& index, int fewest, std::byte* workspace) const {
    TokenPass pass = gathered_pass(index, false, roles.compact_global_q);
    pass.fewest_globals = fewest;
    if (path != CudaPath::kPlain && fewest <= kMostForSmall) {
      TokenPass few = pass;
      few.most_globals = kMostForSmall;
      GatheredPass(small, path, parameters.problem, queue.device, workspace).run(queue, parameters, few);
      pass.fewest_globals = kMostForSmall + 1;
    }
    if (roles.global_q_rows < pass.fewest_globals) return;
    GatheredPass(large, path, parameters.problem, queue.device, workspace).run(queue, parameters, pass);
  }
};

constexpr GlobalQueries kGlobalForward{Pass::kDecode, Pass::kForward};
constexpr GlobalQueries kGlobalGradient{Pass::kDecodeGradient, Pass::kQueryGradient};

// Completes the work of the narrow kernels, and returns the fewest global tokens of an item that they leave.
template <class Problem>
int finish_narrow_rows(const Queue& queue, CudaPath path, const Problem& problem, const TokenIndex& index,
                       std::byte* workspace) {
  const RowsPlan plan(problem, queue.device, workspace);
  if (!plan.serves(path)) return 0;
  if (!plan.is_companion()) plan.launch(queue, index);
  plan.merge(queue, index);
  return plan.most_globals() + 1;
}

}  // namespace

size_t global_rows_workspace_size(const LongformerProblem& problem, const DeviceInfo& device) {
  return std::max(RowsPlan(problem, device).workspace_size(),
                  kGlobalForward.workspace_size(problem.global, device));
}

size_t global_rows_workspace_size(const LongformerBackwardProblem& problem, const DeviceInfo& device) {
  return std::max(
      RowsPlan(problem, device).workspace_size(),
      BackwardPlan(problem.global).carver.size() + kGlobalGradient.workspace_size(problem.global, device));
}

template <class Problem>
Companion companion_for(const Queue& queue, CudaPath path, const Problem& problem, const TokenIndex& index,
                        std::byte* workspace) {
  const RowsPlan plan(problem, queue.device, workspace);
  if (!plan.serves(path) || !plan.is_companion()) return {{queue.device.multiprocessors}};
  return {plan.division(), [plan, &queue, &index] { plan.launch(queue, index); }};
}

template Companion companion_for(const Queue&, CudaPath, const LongformerProblem&, const TokenIndex&,
                                 std::byte*);
template Companion companion_for(const Queue&, CudaPath, const LongformerBackwardProblem&, const TokenIndex&,
                                 std::byte*);

void launch_global_rows(const Queue& queue, CudaPath path, const LongformerProblem& problem,
                        const TokenIndex& index, std::byte* workspace) {
  if (!problem.roles.is_global) return;
  const int fewest = finish_narrow_rows(queue, path, problem, index, workspace);
  const mma::ForwardParameters parameters{problem.global, score_rule_of(problem.global), {}, {}};
  kGlobalForward.run(queue, mma_path_for(problem.global, path), parameters, problem.roles, index, fewest,
                     workspace);
}

void launch_global_rows(const Queue& queue, CudaPath path, const LongformerBackwardProblem& problem,
                        const TokenIndex& index, std::byte* workspace) {
  const AttentionBackwardProblem& global = problem.global;
  if (!global.dq && !global.dk && !global.dv) return;
  if (global.dq && !problem.shares_dq)
    clear_query_gradient(queue, global, index, problem.roles.global_q_rows);
  const int fewest = finish_narrow_rows(queue, path, problem, index, workspace);
  if (problem.roles.global_q_rows < fewest) return;

  const bool has_globals = static_cast<bool>(problem.roles.is_global);
  const BackwardPlan plan(global, workspace);
  path = mma_path_for(global, path);
  if (has_globals) launch_global_terms(queue, global, index, plan.terms);
  if (global.dq && has_globals) {
    kGlobalGradient.run(queue, path, plan.parameters, problem.roles, index, fewest,
                        workspace + plan.carver.size());
  }
  if ((global.dk && (has_globals || !problem.shares_dk)) ||
      (global.dv && (has_globals || !problem.shares_dv))) {
    launch_over_tokens(queue, Pass::kKeyGradient, path, plan.parameters,
                       {.index = index,
                        .visits_globals = true,
                        .compact_q = problem.roles.compact_global_q,
                        .adds_dk = problem.shares_dk,
                        .adds_dv = problem.shares_dv,
                        .fewest_globals = fewest});
  }
}

}  // namespace seqkern::cuda
