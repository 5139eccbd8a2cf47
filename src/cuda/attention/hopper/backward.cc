// Which problems the Hopper backward takes, its workspace, and its kernels in order.
#include "cuda/attention/hopper/backward.h"

#include <algorithm>

#include "backend/workspace.h"
#include "cuda/attention/backward_stages.h"
#include "cuda/attention/hopper/backward/arguments.h"
#include "cuda/attention/hopper/windows.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/round_gradient.h"
#include "gpu/as_const.h"

namespace seqkern::cuda {
namespace hopper::backward {
namespace {

using Problem = AttentionBackwardProblem;

// Jobs and strips are counted in 32 bits.
constexpr int64_t kMaxTiles = int64_t{1} << 28;

bool stages_mask(const Problem& problem) {
  return problem.mask.token_stride != 0 && !problem.has_mask_blocks() &&
         can_stage_mask(head_size_of(problem), static_cast<bool>(problem.channel_scale)) &&
         ptx::tma_can_address(problem.mask, query_shape(problem, problem.k_len));
}

// The warps that compute dq do it, with atomics, from a dS that must not include a cap's slope.
bool sums_bias_gradient(const Problem& problem) {
  const HeadsView& gradient = problem.ddistance_bias;
  return gradient && problem.dq && !problem.deterministic && !problem.channel_scale && problem.softcap == 0 &&
         (gradient.head_stride != 0) == (problem.distance_bias.table.head_stride != 0);
}

template <class T>
auto launcher_of(int head_size) {
  if (head_size == 64) return launch_backward<T, 64>;
  return head_size == 128 ? launch_backward<T, 128> : launch_backward<T, 256>;
}

struct Plan {
  CudaPath refining_path;
  WorkspaceCarver carver;
  Scheduler scheduler;
  Jobs jobs;
  Schedule rows;
  Schedule refining;
  Schedule rounding;  // Of shared keys.
  Workspace workspace;

  Plan(const Problem& problem, const DeviceInfo& device, std::byte* memory = nullptr)
      : refining_path(problem.channel_scale ? CudaPath::kPlain : CudaPath::kHopper),
        carver(memory),
        scheduler(problem, carver),
        jobs(Jobs::plan(problem, job_keys_of(head_size_of(problem)), device, scheduler)),
        rows(scheduler.add({Side::kQueries, kStepQueries, problem.q_heads})),
        refining(refining_schedule(scheduler, refining_path, problem)),
        rounding(jobs.share_keys(problem) ? rounding_schedule(scheduler, problem, Side::kKeys) : Schedule{}),
        workspace(Workspace::take(carver, problem, jobs.share_keys(problem) ? problem.k_len : 0)) {}
};

void run(const Queue& queue, const Problem& problem, std::byte* memory) {
  const bool needs_scores = problem.dq || problem.dk || problem.dv;
  if (!needs_scores && !problem.dsinks) return;
  const Plan plan(problem, queue.device, memory);
  const Workspace& workspace = plan.workspace;
  const Arguments arguments = make_arguments(problem, plan.jobs, plan.rows, workspace);
  const int head_size = head_size_of(problem);
  const auto launch_main =
      problem.dtype == DType::kF16 ? launcher_of<Float16>(head_size) : launcher_of<BFloat16>(head_size);

  workspace.bias.write(queue, problem);
  plan.scheduler.launch(queue);
  refine_terms(queue, plan.refining_path, problem, plan.refining, workspace.statistics.findings);
  compute_row_statistics(queue, arguments);
  if (needs_scores)
    launch_main(
        queue,
        features_of(problem, reads_mask(problem) && problem.mask.token_stride != 0 && !stages_mask(problem)),
        arguments);
  if (workspace.bias.gradients) workspace.bias.finish_gradient(queue, problem);
  if (workspace.dk.sums)
    round_gradient(queue, problem, Side::kKeys, plan.rounding, workspace.dk.sums, problem.dk);
  if (workspace.dv.sums)
    round_gradient(queue, problem, Side::kKeys, plan.rounding, workspace.dv.sums, problem.dv);
  // No other kernel splits scaled keys as this one does, so none can refine the weights for it.
  if (problem.channel_scale)
    redo_coarse_backward(queue, problem, workspace.statistics.findings, memory + plan.carver.size());
}

}  // namespace

int head_size_of(const AttentionInputs& inputs) {
  const int64_t widest = std::max(inputs.head_dim, inputs.value_dim);
  if (widest <= 64) return 64;
  return widest <= 128 ? 128 : 256;
}

bool can_serve(const Problem& problem) {
  const auto is_valid_output = [](const HeadsView& view, const ptx::HeadsShape& shape) {
    return !view || ptx::tma_can_address(gpu::as_const(view), shape);
  };
  const ptx::HeadsShape q = query_shape(problem, problem.head_dim);
  const ptx::HeadsShape out = query_shape(problem, problem.value_dim);
  const ptx::HeadsShape k = key_shape(problem, problem.head_dim);
  const ptx::HeadsShape v = key_shape(problem, problem.value_dim);
  return problem.dtype != DType::kF32 && BiasTable::can_hold(problem) && mma::fits_ampere_layouts(problem) &&
         !mma::is_wide(problem) && has_quick_cap(problem) && ptx::tma_can_address(problem.q, q) &&
         ptx::tma_can_address(problem.k, k) && ptx::tma_can_address(problem.v, v) &&
         ptx::tma_can_address(problem.dout, out) && is_valid_output(problem.dq, q) &&
         is_valid_output(problem.dk, k) && is_valid_output(problem.dv, v) &&
         RowRuns<kStepQueries>::of(problem, problem.batch, problem.q_heads,
                                   std::max(problem.q_len, problem.k_len))
                 .count <= kMaxTiles;
}

Workspace Workspace::take(WorkspaceCarver& carver, const Problem& problem, int64_t shared_keys) {
  const auto take_turns = [&](const GradientSums::Strips& strips) {
    return problem.deterministic ? carver.take<int>(strips.count) : nullptr;
  };
  const auto of_queries = GradientSums::strips_of_queries(problem);
  const auto of_keys = GradientSums::Strips::of(problem, problem.kv_batch, problem.kv_heads, shared_keys);
  Workspace taken{};
  taken.statistics = RowStatistics::take(carver, problem);
  taken.bias = BiasTable::take(carver, problem, sums_bias_gradient(problem));
  if (problem.dq) taken.dq.sums = GradientSums::take(carver, of_queries, problem.head_dim);

  const size_t before_zeros = carver.size();
  taken.tickets = carver.take<int>(1);
  taken.zeros = reinterpret_cast<std::byte*>(taken.tickets);
  taken.finished_jobs = carver.take<int>(problem.sequences(), problem.kv_heads);
  taken.cleared_strips = carver.take<int>(problem.sequences(), problem.kv_heads);
  if (problem.dq) taken.dq.turns = take_turns(of_queries);
  if (problem.dk && shared_keys > 0)
    taken.dk = {GradientSums::take(carver, of_keys, problem.head_dim), take_turns(of_keys)};
  if (problem.dv && shared_keys > 0)
    taken.dv = {GradientSums::take(carver, of_keys, problem.value_dim), take_turns(of_keys)};
  taken.zero_count = carver.size() - before_zeros;
  return taken;
}

Arguments make_arguments(const Problem& problem, const Jobs& jobs, const Schedule& rows,
                         const Workspace& workspace) {
  const bool is_mask_staged = stages_mask(problem);
  const ScoreRule rule = score_rule_of(problem);
  const auto map_of = [&](const HeadsView& gradient, int64_t channels) {
    return gradient && sends_strips(head_size_of(problem))
               ? key_map(problem, gpu::as_const(gradient), channels, GradientSums::kStripRows)
               : ptx::TensorMap{};
  };
  return {
      .q = query_map(problem, problem.q, problem.head_dim, kStepQueries),
      .k = key_map(problem, problem.k, problem.head_dim, jobs.job_keys),
      .v = key_map(problem, problem.v, problem.value_dim, jobs.job_keys),
      .dout = query_map(problem, problem.dout, problem.value_dim, kStepQueries),
      .dk = map_of(problem.dk, problem.head_dim),
      .dv = map_of(problem.dv, problem.value_dim),
      .mask =
          is_mask_staged ? query_map(problem, problem.mask, problem.k_len, kStepQueries) : ptx::TensorMap{},
      .is_mask_staged = is_mask_staged,
      .problem = problem,
      .additions = Additions::of(problem, workspace.bias),
      .score_rule = rule,
      .product_factor = rule.product_factor(),
      .scale = static_cast<float>(problem.scale),
      .jobs = jobs,
      .rows = rows,
      .workspace = workspace,
  };
}

}  // namespace hopper::backward

Candidate<AttentionBackwardProblem> hopper_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device) {
  using namespace hopper::backward;
  if (!can_serve(problem)) return std::nullopt;
  const size_t for_redo =
      problem.channel_scale ? plain_attention_backward(problem, device).value().workspace_size : 0;
  const size_t size = Plan(problem, device).carver.size() + for_redo;
  return sums_bias_gradient(problem)
             ? offer_backward<run, BiasGradient::kSummed>("hopper", size, problem, device)
             : offer_backward<run>("hopper", size, problem, device);
}

}  // namespace seqkern::cuda
