// Which problems the Hopper backward takes, its workspace, and its kernels in order.
#include "cuda/attention/hopper/backward.h"

#include <algorithm>
#include <span>

#include "backend/workspace.h"
#include "cuda/attention/hopper/backward/arguments.h"
#include "cuda/attention/hopper/shapes.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/round_gradient.h"
#include "cuda/longformer/narrow/global_keys.h"
#include "cuda/runtime.h"
#include "gpu/as_const.h"

namespace seqkern::cuda {
namespace hopper::backward {
namespace {

using Problem = AttentionBackwardProblem;

// Jobs and strips are counted in 32 bits.
constexpr int64_t kMaxTiles = int64_t{1} << 28;

int head_size_of(const Problem& problem) {
  const int64_t widest = std::max(problem.head_dim, problem.value_dim);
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
  return problem.dtype != DType::kF32 && mma::fits_ampere_layouts(problem) && has_quick_cap(problem) &&
         ptx::tma_can_address(problem.q, q) && ptx::tma_can_address(problem.k, k) &&
         ptx::tma_can_address(problem.v, v) && ptx::tma_can_address(problem.dout, out) &&
         is_valid_output(problem.dq, q) && is_valid_output(problem.dk, k) && is_valid_output(problem.dv, v) &&
         problem.batch * problem.q_heads <=
             kMaxTiles / ceil_div(std::max(problem.q_len, problem.k_len), kStepQueries);
}

bool stages_mask(const Problem& problem) {
  return problem.mask.token_stride != 0 &&
         can_stage_mask(head_size_of(problem), static_cast<bool>(problem.channel_scale)) &&
         ptx::tma_can_address(problem.mask, query_shape(problem, problem.k_len));
}

Variant variant_of(const Problem& problem) {
  if (problem.channel_scale) return Variant::kChannelScale;
  if (problem.has_dropout || (problem.mask.token_stride != 0 && !stages_mask(problem)))
    return Variant::kGeneral;
  if (problem.mask) return problem.softcap != 0 ? Variant::kCapAndMask : Variant::kMask;
  return problem.softcap != 0 ? Variant::kCap : Variant::kPlain;
}

struct Workspace {
  RowStatistics statistics;
  OrderedSums dq;
  OrderedSums dk;
  OrderedSums dv;
  int* tickets;
  int* finished_jobs;
  size_t zeros_begin;  // All from here starts as zeros, but for the sums of dq, which come last.
  size_t dq_begin;
  size_t size;

  // The first `shared_keys` of a head get their gradients from several jobs.
  Workspace(const Problem& problem, int64_t shared_keys, std::byte* memory) {
    WorkspaceCarver carver(memory);
    const auto take_sums = [&](const ptx::HeadsShape& shape) -> OrderedSums {
      const int64_t strips = shape.batch * shape.heads * GradientSums::strips_for(shape.tokens);
      int* turns = problem.deterministic ? carver.take<int>(strips, kTurnsPerStrip) : nullptr;
      dq_begin = carver.size();
      return {GradientSums::take(carver, shape.batch, shape.heads, shape.tokens, shape.channels), turns};
    };
    statistics = RowStatistics::take(carver, problem);
    zeros_begin = carver.size();
    tickets = carver.take<int>(1);
    finished_jobs = carver.take<int>(problem.batch, problem.kv_heads);
    if (problem.dk && shared_keys > 0)
      dk = take_sums({problem.kv_batch, problem.kv_heads, shared_keys, problem.head_dim});
    if (problem.dv && shared_keys > 0)
      dv = take_sums({problem.kv_batch, problem.kv_heads, shared_keys, problem.value_dim});
    dq_begin = carver.size();
    if (problem.dq) dq = take_sums(query_shape(problem, problem.head_dim));
    size = carver.size();
  }
};

Schedule schedule_of(const Problem& problem, const DeviceInfo& device) {
  return Schedule::plan(problem, job_keys_of(head_size_of(problem)), device);
}

Arguments make_arguments(const Problem& problem, const Schedule& schedule, const Workspace& workspace) {
  const bool is_mask_staged = stages_mask(problem);
  const auto scale = static_cast<float>(problem.scale);
  const auto softcap = static_cast<float>(problem.softcap);
  return {
      .q = ptx::make_tensor_map(problem.q, query_shape(problem, problem.head_dim), kStepQueries),
      .k = ptx::make_tensor_map(problem.k, key_shape(problem, problem.head_dim), schedule.job_keys),
      .v = ptx::make_tensor_map(problem.v, key_shape(problem, problem.value_dim), schedule.job_keys),
      .dout = ptx::make_tensor_map(problem.dout, query_shape(problem, problem.value_dim), kStepQueries),
      .mask = is_mask_staged
                  ? ptx::make_tensor_map(problem.mask, query_shape(problem, problem.k_len), kStepQueries)
                  : ptx::TensorMap{},
      .is_mask_staged = is_mask_staged,
      .problem = problem,
      .schedule = schedule,
      .statistics = workspace.statistics,
      .dq = workspace.dq,
      .dk = workspace.dk,
      .dv = workspace.dv,
      .tickets = workspace.tickets,
      .finished_jobs = workspace.finished_jobs,
      .scale = scale,
      .softcap = softcap,
      .product_factor = product_factor(scale, softcap),
      .scaling = scaling_of(problem),
      .tokens = {},
      .division = {},
      .flags = getenv("SKF") ? atoi(getenv("SKF")) : 0,
  };
}

template <class T>
auto launcher_of(int head_size) {
  if (head_size == 64) return launch_kernel<T, 64>;
  return head_size == 128 ? launch_kernel<T, 128> : launch_kernel<T, 256>;
}

void run(const Queue& queue, const Problem& problem, std::byte* memory) {
  if (!problem.dq && !problem.dk && !problem.dv) return;
  const Schedule schedule = schedule_of(problem, queue.device);
  const Workspace workspace(problem, schedule.shared_keys(problem), memory);
  const Arguments arguments = make_arguments(problem, schedule, workspace);
  const Variant variant = variant_of(problem);
  const int head_size = head_size_of(problem);
  const auto launch_main =
      problem.dtype == DType::kF16 ? launcher_of<Float16>(head_size) : launcher_of<BFloat16>(head_size);

  refine_terms(queue, problem.channel_scale ? CudaPath::kPlain : CudaPath::kHopper, problem,
               workspace.statistics.findings);
  const size_t first_sums =
      (workspace.dq.sums.strips_per_head * problem.group_size() * schedule.heads_ahead) *
      GradientSums::kStripRows * problem.head_dim * sizeof(float);
  compute_row_statistics(queue, problem, workspace.statistics,
                         {memory + workspace.zeros_begin, memory + workspace.dq_begin + first_sums});
  launch_main(queue, variant, arguments);
  if (workspace.dk.sums) round_gradient(queue, workspace.dk.sums, problem.dk);
  if (workspace.dv.sums) round_gradient(queue, workspace.dv.sums, problem.dv);
  // No other kernel splits scaled keys as this one does, so none can refine the weights for it.
  if (problem.channel_scale)
    redo_coarse_backward(queue, problem, workspace.statistics.findings, memory + workspace.size);
}

template <class T>
auto longformer_launcher_of(int head_size) {
  return head_size == 64 ? launch_longformer_kernel<T, 64> : launch_longformer_kernel<T, 128>;
}

void run_longformer(const Queue& queue, const Problem& problem, const TokenIndex& tokens,
                    const Companion& companion, std::byte* memory) {
  if (!problem.dq && !problem.dk && !problem.dv) return;
  Schedule band{};
  band.job_keys = kLongformerJobKeys;
  band.key_tiles = static_cast<int>(ceil_div(problem.k_len, kLongformerJobKeys));
  band.lanes = static_cast<int>(problem.batch * problem.q_heads);
  const Workspace workspace(problem, kLongformerJobKeys, memory);
  Arguments arguments = make_arguments(problem, band, workspace);
  arguments.tokens = tokens;
  arguments.statistics.findings = reinterpret_cast<int*>(tokens.counter);
  arguments.division = companion.division;
  const int head_size = head_size_of(problem);
  const auto launch_main = problem.dtype == DType::kF16 ? longformer_launcher_of<Float16>(head_size)
                                                        : longformer_launcher_of<BFloat16>(head_size);

  check(cudaMemsetAsync(memory + workspace.zeros_begin, 0, workspace.dq_begin - workspace.zeros_begin,
                        queue.stream),
        "clearing a workspace");
  narrow::differentiate_global_keys(queue, arguments);
  launch_main(queue, arguments);
  companion.launch();
  if (problem.dk) round_gathered_gradient(queue, workspace.dk.sums, problem.dk, tokens);
  if (problem.dv) round_gathered_gradient(queue, workspace.dv.sums, problem.dv, tokens);
}

}  // namespace
}  // namespace hopper::backward

Candidate<AttentionBackwardProblem> hopper_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device) {
  using namespace hopper::backward;
  if (!can_serve(problem)) return std::nullopt;
  const Workspace workspace(problem, schedule_of(problem, device).shared_keys(problem), nullptr);
  const size_t for_redo =
      problem.channel_scale ? plain_attention_backward(problem, device).value().workspace_size : 0;
  return offer<AttentionBackwardProblem, run>("hopper", workspace.size + for_redo);
}

RowsCandidate<AttentionBackwardProblem> hopper_longformer_backward(const AttentionBackwardProblem& ordinary,
                                                                   const DeviceInfo& /*device*/) {
  using namespace hopper::backward;
  if (!can_serve(ordinary) || ordinary.deterministic ||
      job_keys_of(head_size_of(ordinary)) != kLongformerJobKeys)
    return std::nullopt;
  return {{"hopper", Workspace(ordinary, kLongformerJobKeys, nullptr).size, run_longformer}};
}

}  // namespace seqkern::cuda
