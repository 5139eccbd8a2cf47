// Longformer's ordinary rows on the Hopper path.
#include "cuda/longformer/ordinary_rows.h"

#include "cuda/attention/mma/operands.h"
#include "cuda/longformer/gathered_rows.h"
#include "cuda/longformer/gathered_tile.h"
#include "cuda/longformer/hopper/backward.h"
#include "cuda/longformer/hopper/forward.h"
#include "cuda/longformer/narrow/global_keys.h"
#include "cuda/runtime.h"

namespace seqkern::cuda {
namespace {

hopper::Features forward_features(const AttentionProblem& ordinary, int head_size) {
  if (ordinary.has_dropout && head_size == 64 && hopper::forward::has_quick_scale(ordinary))
    return hopper::kDropout;
  return score_rule_of(ordinary).modifies ? hopper::kGeneral : 0;
}

void run_forward(const Queue& queue, const AttentionProblem& ordinary, const TokenIndex& tokens,
                 const Companion& companion, std::byte* /*workspace*/) {
  using namespace hopper::forward;
  const int head_size = head_size_of(ordinary, true);
  const hopper::Features features = forward_features(ordinary, head_size);
  WorkspaceCarver nothing;
  Scheduler scheduler(ordinary, nothing);
  LongformerParameters parameters{make_parameters(ordinary, longformer_tiling(head_size, features),
                                                  kPieceKeys, queue.device, scheduler, tokens.counter),
                                  tokens, companion.division};
  parameters.looks_ahead = true;
  const auto launch =
      ordinary.dtype == DType::kF16 ? launch_longformer<Float16> : launch_longformer<BFloat16>;
  launch(queue, head_size, features, parameters);
  companion.launch();
}

void run_backward(const Queue& queue, const AttentionBackwardProblem& problem, const TokenIndex& tokens,
                  const Companion& companion, std::byte* memory) {
  using namespace hopper::backward;
  if (!problem.dq && !problem.dk && !problem.dv) return;
  const auto tiles_of = [&](int rows) {
    return Schedule::dense(problem.batch, problem.q_heads, ceil_div(problem.k_len, rows));
  };
  const Jobs band{.schedule = tiles_of(kMostJobKeys),
                  .job_keys = kMostJobKeys,
                  .group = {},
                  .key_heads = static_cast<int>(problem.batch * problem.q_heads)};
  WorkspaceCarver carver(memory);
  Workspace workspace = Workspace::take(carver, problem, GatheredTile::kRows);
  workspace.statistics.findings = reinterpret_cast<int*>(tokens.counter);
  const LongformerArguments arguments{make_arguments(problem, band, tiles_of(kStepQueries), workspace),
                                      tokens, companion.division};
  const auto launch = problem.dtype == DType::kF16 ? launch_longformer<Float16> : launch_longformer<BFloat16>;

  check(cudaMemsetAsync(workspace.zeros, 0, workspace.zero_count, queue.stream), "clearing a workspace");
  hopper::narrow::differentiate_global_keys(queue, arguments);
  launch(queue, arguments);
  companion.launch();
  longformer::round_gathered_gradients(queue, problem, tokens, workspace.dk.sums, workspace.dv.sums);
}

}  // namespace

RowsCandidate<AttentionProblem> hopper_longformer(const AttentionProblem& ordinary,
                                                  const DeviceInfo& /*device*/) {
  if (!hopper::forward::is_supported(ordinary) || mma::is_wide(ordinary)) return std::nullopt;
  return {{"hopper", 0, run_forward}};
}

RowsCandidate<AttentionBackwardProblem> hopper_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& /*device*/) {
  using namespace hopper::backward;
  if (!can_serve(ordinary) || ordinary.deterministic || job_keys_of(head_size_of(ordinary)) != kMostJobKeys)
    return std::nullopt;
  WorkspaceCarver carver;
  Workspace::take(carver, ordinary, GatheredTile::kRows);
  return {{"hopper", carver.size(), run_backward}};
}

}  // namespace seqkern::cuda
