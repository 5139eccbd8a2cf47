// The choice of the forward's variant and of the number of splits.
#include "backend/workspace.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/waves.h"

namespace seqkern::cuda {
namespace mma {
namespace {

// With more rows per matrix, blocks of one warp would read the keys too often.
constexpr int64_t kMostDecodeRows = 32;

int64_t packed_rows(const AttentionInputs& inputs) { return inputs.group_size() * inputs.q_len; }

Waves waves_of(const Variant& variant, const DeviceInfo& device) {
  // Fewer bytes in flight leave the memory idle. More do not help, and so more splits only lengthen the
  // merge.
  constexpr int64_t kBytesInFlight = 64 << 10;
  const int64_t resident = resident_blocks(variant, device);
  const int64_t streaming =
      kBytesInFlight / (int64_t{2} * variant.tiling().columns * row_bytes(variant.format, variant.channels));
  const int64_t saturating = variant.pass == Pass::kDecode ? lesser(streaming, resident) : resident;
  return {resident * device.multiprocessors, saturating * device.multiprocessors, 1, 1};
}

struct ForwardPlan {
  Variant variant;
  ForwardParameters parameters;
  size_t workspace_size;
};

ForwardPlan plan_forward(CudaPath path, const AttentionProblem& problem, const DeviceInfo& device,
                         std::byte* workspace = nullptr) {
  const bool decodes = path != CudaPath::kPlain && packed_rows(problem) <= kMostDecodeRows;
  const Variant variant = variant_of(decodes ? Pass::kDecode : Pass::kForward, path, problem);
  Work work = work_of(variant, problem, problem.batch, packed_rows(problem), problem.value_dim);

  SplitResults splits{};
  splits.width = SplitResults::width_for(problem.value_dim);
  splits.count = waves_of(variant, device)
                     .best_split_count(work.blocks(), ceil_div(key_span(problem), variant.tiling().columns),
                                       most_splits(problem));
  work.splits = Divisor(splits.count);
  WorkspaceCarver carver(workspace);
  if (splits.count > 1) {
    const int64_t rows = problem.batch * problem.q_heads * problem.q_len * splits.count;
    splits.rows = carver.take<SplitResults::Row>(rows);
    splits.values = carver.take<float>(rows, splits.width);
  }
  return {variant, {problem, scaling_of(problem), work, splits}, carver.size()};
}

template <CudaPath kPath>
void run_forward(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const ForwardPlan plan = plan_forward(kPath, problem, queue.device, workspace);
  if (plan.variant.pass == Pass::kDecode) {
    launch_decode(queue, plan.variant, plan.parameters);
  } else {
    with_format(plan.variant.format, [&](auto format) {
      launch_forward<decltype(format)::value>(queue, plan.variant, plan.parameters);
    });
  }
  if (plan.parameters.splits.count > 1) launch_split_merge(queue, plan.parameters);
}

}  // namespace
}  // namespace mma

Candidate<AttentionProblem> decoding_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  constexpr int64_t kTileRows = 128;
  const int64_t keys = mma::key_span(problem);
  const int64_t unpacked_tiles = problem.batch * problem.q_heads * ceil_div(problem.q_len, kTileRows);
  const bool few_rows = mma::packed_rows(problem) <= mma::kMostDecodeRows ||
                        (problem.group_size() > 1 && problem.q_len <= kTileRows / 4);
  const bool few_tiles = 3 * unpacked_tiles <= device.multiprocessors;
  // Packing a group pays for any number of keys: it fills a tile, and reads them once.
  const bool is_grouped_step = problem.group_size() > 1 && mma::packed_rows(problem) <= mma::kMostDecodeRows;
  if (is_grouped_step || (few_rows && keys >= 256) || (few_tiles && keys >= 2048))
    return ampere_attention(problem, device);
  return std::nullopt;
}

Candidate<AttentionProblem> ampere_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  if (!mma::fits_ampere_tiles(problem)) return std::nullopt;
  const mma::ForwardPlan plan = mma::plan_forward(CudaPath::kAmpere, problem, device);
  const char* name = plan.variant.pass == mma::Pass::kDecode ? "ampere_decode"
                     : plan.parameters.splits.count > 1      ? "ampere_split"
                                                             : "ampere";
  return offer<AttentionProblem, mma::run_forward<CudaPath::kAmpere>>(name, plan.workspace_size);
}

Candidate<AttentionProblem> plain_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  return offer<AttentionProblem, mma::run_forward<CudaPath::kPlain>>(
      "plain", mma::plan_forward(CudaPath::kPlain, problem, device).workspace_size);
}

}  // namespace seqkern::cuda
