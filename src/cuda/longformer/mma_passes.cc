#include "cuda/longformer/mma_passes.h"

#include "cuda/longformer/gathered_rows.h"

namespace seqkern::cuda::longformer {

using mma::Pass;

void launch(const Queue& queue, const mma::Variant& variant, const mma::ForwardParameters& parameters,
            const TokenPass& pass) {
  mma::with_format(variant.format, [&](auto format) {
    launch_forward<decltype(format)::value>(queue, variant, parameters, pass);
  });
}

void launch(const Queue& queue, const mma::Variant& variant, const mma::BackwardParameters& parameters,
            const TokenPass& pass) {
  mma::with_format(variant.format, [&](auto format) {
    launch_backward<decltype(format)::value>(queue, variant, parameters, pass);
  });
}

GatheredPass::GatheredPass(Pass kind, CudaPath path, const AttentionInputs& inputs, const DeviceInfo& device,
                           std::byte* workspace)
    : variant_(mma::variant_of(kind, path, inputs)),
      blocks_(mma::blocks_of(variant_, inputs, Schedule::dense(inputs.batch, inputs.q_heads, 1),
                             inputs.head_dim)) {
  const mma::Tiling tiling = variant_.tiling();
  const int64_t blocks = mma::resident_blocks(variant_, device) * device.multiprocessors / blocks_.count();
  const int64_t most = lesser(ceil_div(inputs.k_len, tiling.columns), Cut::kMostSplits);
  splits_.count = static_cast<int>(clamped(blocks, 1, most));
  splits_.width = mma::SplitResults::width_for(inputs.head_dim);
  blocks_.schedule = Schedule::dense(inputs.batch, inputs.q_heads, splits_.count);
  if (splits_.count == 1) return;
  WorkspaceCarver carver(workspace);
  const int64_t slots = inputs.batch * inputs.q_heads * splits_.count * tiling.rows();
  splits_.values = carver.take<float>(slots, splits_.width);
  if (kind == Pass::kForward || kind == Pass::kDecode)
    splits_.rows = carver.take<mma::SplitResults::Row>(slots);
  if (kind == Pass::kKeyGradient) dv_slots_ = carver.take<float>(slots, splits_.width);
  workspace_size_ = carver.size();
}

void GatheredPass::run(const Queue& queue, mma::ForwardParameters parameters, const TokenPass& pass) const {
  parameters.blocks = blocks_;
  parameters.splits = splits_;
  launch(queue, variant_, parameters, pass);
  const AttentionProblem& problem = parameters.problem;
  merge_gathered_rows(queue, problem, pass,
                      {splits_, variant_.tiling().rows(), mma::MergedViews::of(problem)});
}

void GatheredPass::run(const Queue& queue, mma::BackwardParameters parameters, const TokenPass& pass) const {
  parameters.blocks = blocks_;
  parameters.splits = splits_;
  parameters.dv_slots = dv_slots_;
  launch(queue, variant_, parameters, pass);
  const AttentionBackwardProblem& problem = parameters.problem;
  const auto add_up = [&](float* values, const HeadsView& gradient, bool is_compact) {
    const mma::SplitResults slots{splits_.count, splits_.width, nullptr, values};
    merge_gathered_rows(
        queue, problem, pass,
        {.splits = slots, .tile_rows = variant_.tiling().rows(), .to = {gradient}, .is_compact = is_compact});
  };
  if (variant_.pass != Pass::kKeyGradient) return add_up(splits_.values, problem.dq, pass.compact_q);
  add_up(splits_.values, problem.dk, false);
  add_up(dv_slots_, problem.dv, false);
}

}  // namespace seqkern::cuda::longformer
