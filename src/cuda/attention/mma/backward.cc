// The backward's workspace and its sequence of passes.
#include <optional>
#include <span>

#include "cuda/attention/backward_stages.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/partial_sums.h"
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

  // For the passes' own schedules and sums, before the launch.
  WorkspaceCarver& carver() { return carver_; }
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

// Chunks are fetched anew at every step, which is more than L2 can deliver.
Variant gradient_variant(Pass pass, CudaPath path, const AttentionInputs& inputs, const DeviceInfo& device) {
  const Variant chunked = variant_of(pass, path, inputs);
  const Variant whole{pass, chunked.format, kWholeChannels};
  const bool fits = greater(inputs.head_dim, inputs.value_dim) <= whole.channels &&
                    whole.shared_memory() <= static_cast<size_t>(device.shared_memory);
  return chunked.channels == kWideChannels && fits ? whole : chunked;
}

struct TwoPasses {
  Preparation preparation;
  Variant for_keys;
  Variant for_queries;
  Blocks key_blocks;
  Blocks query_blocks;

  TwoPasses(const AttentionBackwardProblem& problem, const DeviceInfo& device, CudaPath path,
            std::byte* workspace = nullptr)
      : preparation(problem, path, false, workspace),
        for_keys(gradient_variant(Pass::kKeyGradient, path, problem, device)),
        for_queries(gradient_variant(Pass::kQueryGradient, path, problem, device)),
        key_blocks(blocks_of(for_keys, problem, preparation.scheduler(), Side::kKeys,
                             greater(problem.dk ? problem.head_dim : 0, problem.dv ? problem.value_dim : 0))),
        query_blocks(
            blocks_of(for_queries, problem, preparation.scheduler(), Side::kQueries, problem.head_dim)) {}
};

void launch_two_passes(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                       const int* condition, std::byte* workspace) {
  if (!problem.dq && !problem.dk && !problem.dv && !problem.dsinks) return;
  const TwoPasses passes(problem, queue.device, path, workspace);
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

// The passes for the mask and the bias follow a backward on any path.
CudaPath usable_path(CudaPath path, const AttentionBackwardProblem& problem) {
  return fits_ampere_tiles(problem) ? path : CudaPath::kPlain;
}

// Two waves, as a multiprocessor holds two blocks of the passes that ask.
int64_t wanted_blocks(const DeviceInfo& device) { return int64_t{4} * device.multiprocessors; }

struct MaskPass {
  static constexpr Tiling kTiling = tiling_of(Pass::kMaskGradient, Format::kPlain, kChunkChannels);

  Preparation preparation;
  PartialSums sums;
  Blocks blocks;

  MaskPass(const AttentionBackwardProblem& problem, const DeviceInfo& device, CudaPath path,
           std::byte* workspace = nullptr)
      : preparation(problem, path, false, workspace) {
    const HeadsView& dmask = problem.dmask;
    const auto own = [](int64_t stride, int64_t size) { return stride == 0 ? 1 : size; };
    sums = {{own(dmask.batch_stride, problem.batch), own(dmask.head_stride, problem.q_heads),
             own(dmask.token_stride, problem.q_len), own(dmask.channel_stride, problem.k_len)},
            1};
    const int64_t query_tiles = ceil_div(sums.sizes[2], kTiling.rows());
    const int64_t key_tiles = ceil_div(sums.sizes[3], kTiling.columns);
    const int64_t own_rows = sums.sizes[0] * sums.sizes[1] * query_tiles;
    const int64_t summed_rows =
        problem.batch * problem.q_heads * ceil_div(problem.q_len, kTiling.rows()) / own_rows;
    const int64_t turns =
        summed_rows > 1 ? summed_rows : ceil_div(problem.k_len, kTiling.columns) / key_tiles;
    sums.count = clamped(wanted_blocks(device) / (own_rows * key_tiles), 1, turns);
    if (sums.count > 1) sums.take(preparation.carver());
    blocks = Blocks::of(problem, Schedule::dense(sums.sizes[0], sums.sizes[1], query_tiles, {}, sums.count),
                        key_tiles);
  }

  void launch(const Queue& queue, const Variant& variant, const HeadsView& dmask) const {
    BackwardParameters parameters = preparation.launch(queue);
    if (sums.count > 1) {
      parameters.problem.dmask = sums.first();
      parameters.splits.width = static_cast<int>(sums.elements());
    }
    launch_pass(queue, variant, blocks, parameters);
    if (sums.count > 1) sums.write_total(queue, dmask);
  }
};

struct BiasPass {
  static constexpr int kWarps = tiling_of(Pass::kBiasGradient, Format::kPlain, kChunkChannels).warps;

  Preparation preparation;
  PartialSums sums;
  Blocks blocks;

  BiasPass(const AttentionBackwardProblem& problem, const DeviceInfo& device, CudaPath path,
           std::byte* workspace = nullptr)
      : preparation(problem, path, false, workspace) {
    // The warps' tables take no more room than this or q in f32, unless one block's are larger.
    constexpr int64_t kFreeElements = 4 << 20;
    constexpr int64_t kFewestRows = 64;
    const int64_t columns = problem.distance_bias.columns();
    const int64_t room = greater(kFreeElements / problem.q_heads, problem.total_queries() * problem.head_dim);
    const int64_t tiles = problem.total_queries() / kFewestRows + problem.batch;
    const int64_t shares =
        clamped(lesser(wanted_blocks(device) / problem.q_heads, room / (kWarps * columns)), 1, tiles);
    const int64_t heads = problem.ddistance_bias.head_stride == 0 ? 1 : problem.q_heads;
    sums = {{1, heads, 1, columns}, shares * kWarps * problem.q_heads / heads};
    sums.take(preparation.carver());
    blocks = Blocks::of(problem, Schedule::dense(1, problem.q_heads, shares));
  }

  void launch(const Queue& queue, const Variant& variant, const HeadsView& gradient) const {
    BackwardParameters parameters = preparation.launch(queue);
    parameters.splits.values = sums.data;
    parameters.splits.width = static_cast<int>(sums.sizes[3]);
    launch_pass(queue, variant, blocks, parameters);
    sums.write_total(queue, gradient);
  }
};

}  // namespace
}  // namespace mma

Candidate<AttentionBackwardProblem> ampere_attention_backward(const AttentionBackwardProblem& problem,
                                                              const DeviceInfo& device) {
  if (!mma::fits_ampere_tiles(problem)) return std::nullopt;
  if (mma::can_run_one_pass(problem, device)) {
    return offer_backward<mma::run_one_pass>("ampere", mma::OnePass(problem).preparation.workspace_size(),
                                             problem, device);
  }
  return offer_backward<mma::run_two_passes<CudaPath::kAmpere>>(
      "ampere_two_pass", mma::TwoPasses(problem, device, CudaPath::kAmpere).preparation.workspace_size(),
      problem, device);
}

Candidate<AttentionBackwardProblem> plain_attention_backward(const AttentionBackwardProblem& problem,
                                                             const DeviceInfo& device) {
  return offer_backward<mma::run_two_passes<CudaPath::kPlain>>(
      "plain", mma::TwoPasses(problem, device, CudaPath::kPlain).preparation.workspace_size(), problem,
      device);
}

void redo_coarse_backward(const Queue& queue, const AttentionBackwardProblem& problem, const int* findings,
                          std::byte* workspace) {
  mma::launch_two_passes(queue, CudaPath::kPlain, problem, findings, workspace);
}

size_t modifier_gradients_size(const AttentionBackwardProblem& problem, const DeviceInfo& device) {
  // The plain path has the smallest tiles, and so the longest lists.
  constexpr CudaPath kPath = CudaPath::kPlain;
  return std::max(
      problem.dmask ? mma::MaskPass(problem, device, kPath).preparation.workspace_size() : 0,
      problem.ddistance_bias ? mma::BiasPass(problem, device, kPath).preparation.workspace_size() : 0);
}

void launch_modifier_gradients(const Queue& queue, CudaPath path, const AttentionBackwardProblem& problem,
                               std::byte* workspace) {
  path = mma::usable_path(path, problem);
  if (problem.dmask) {
    mma::MaskPass(problem, queue.device, path, workspace)
        .launch(queue, mma::variant_of(mma::Pass::kMaskGradient, path, problem), problem.dmask);
  }
  if (problem.ddistance_bias) {
    mma::BiasPass(problem, queue.device, path, workspace)
        .launch(queue, mma::variant_of(mma::Pass::kBiasGradient, path, problem), problem.ddistance_bias);
  }
}

}  // namespace seqkern::cuda
