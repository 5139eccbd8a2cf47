// The choice of the forward's variant.
#include "cuda/attention/lookup.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"
#include "cuda/attention/mma/split_plan.h"

namespace seqkern::cuda {
namespace mma {
namespace {

constexpr int64_t kFewestUngroupedKeys = 256;

// With more rows for a key head, blocks of one warp would read the keys too often. Packed sequences mostly
// have fewer than the most.
bool suits_decoding(const AttentionInputs& inputs) {
  return !is_wide(inputs) &&
         has_few_rows(inputs, inputs.packing || inputs.batch_invariant ? kFewPackedRows : 32);
}

Waves waves_of(const Variant& variant, const DeviceInfo& device) {
  // Fewer bytes in flight leave the memory idle. More do not help, so more splits only lengthen the merge.
  constexpr int64_t kBytesInFlight = 64 << 10;
  const int64_t resident = resident_blocks(variant, device);
  const int64_t streaming =
      kBytesInFlight / (int64_t{2} * variant.tiling().columns * row_bytes(variant.format, variant.channels));
  // Bytes take so long to widen that it needs all blocks to keep them in flight.
  const int64_t saturating =
      variant.pass == Pass::kDecode && !variant.has_bytes ? lesser(streaming, resident) : resident;
  return {resident * device.multiprocessors, saturating * device.multiprocessors, 1, 1};
}

Variant forward_variant(CudaPath path, const AttentionProblem& problem) {
  const bool decodes = path != CudaPath::kPlain && suits_decoding(problem);
  return variant_of(decodes ? Pass::kDecode : Pass::kForward, path, problem);
}

BlockShape block_shape_of(const Variant& variant, const AttentionProblem& problem, const DeviceInfo& device) {
  return {variant.tiling().rows(),
          variant.tiling().columns,
          blocks_of(variant, problem, {}, problem.value_dim).slices.value(),
          variant.pass == Pass::kDecode,
          waves_of(variant, device),
          variant.has_bytes};
}

template <CudaPath kPath>
void run_forward(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  const Variant variant = forward_variant(kPath, problem);
  const SplitPlan plan(problem, block_shape_of(variant, problem, queue.device), workspace);
  plan.run(queue, [&] {
    if (variant.has_bytes) return launch_byte_forward(queue, variant, plan);
    if (variant.pass == Pass::kDecode) return launch_decode(queue, variant, plan.parameters());
    with_format(variant.format, [&](auto format) {
      launch_forward<decltype(format)::value>(queue, variant, plan.parameters());
    });
  });
}

}  // namespace
}  // namespace mma

bool is_decoding(const AttentionInputs& inputs) {
  // Grouping heads pays for any number of keys: it fills a tile, and reads them once.
  return mma::suits_decoding(inputs) &&
         (inputs.batch_invariant || inputs.group_size() > 1 || inputs.packing ||
          mma::key_span(inputs) >= mma::kFewestUngroupedKeys);
}

Candidate<AttentionProblem> decoding_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  if (is_decoding(problem)) return ampere_attention(problem, device);
  if (problem.batch_invariant) return std::nullopt;
  constexpr int64_t kTileRows = 128;
  const int64_t keys = mma::key_span(problem);
  const int64_t ungrouped_tiles =
      stored_items(problem) * problem.q_heads * ceil_div(problem.q_len, kTileRows);
  const bool few_rows = problem.group_size() > 1 && most_queries(problem) <= kTileRows / 4;
  const bool few_tiles = 3 * ungrouped_tiles <= device.multiprocessors;
  if ((few_rows && keys >= mma::kFewestUngroupedKeys) || (few_tiles && keys >= 2048))
    return ampere_attention(problem, device);
  return std::nullopt;
}

Candidate<AttentionProblem> ampere_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  if (!mma::fits_ampere_tiles(problem)) return std::nullopt;
  const mma::Variant variant = mma::forward_variant(CudaPath::kAmpere, problem);
  const mma::SplitPlan plan(problem, mma::block_shape_of(variant, problem, device));
  if (variant.pass == mma::Pass::kDecode)
    return offer_after<launch_ampere_attention, Lookup::kKeyGaps>("ampere_decode", plan.workspace_size());
  return offer<AttentionProblem, launch_ampere_attention>(plan.may_split() ? "ampere_split" : "ampere",
                                                          plan.workspace_size());
}

void launch_ampere_attention(const Queue& queue, const AttentionProblem& problem, std::byte* workspace) {
  mma::run_forward<CudaPath::kAmpere>(queue, problem, workspace);
}

Candidate<AttentionProblem> plain_attention(const AttentionProblem& problem, const DeviceInfo& device) {
  const mma::BlockShape shape =
      mma::block_shape_of(mma::forward_variant(CudaPath::kPlain, problem), problem, device);
  return offer<AttentionProblem, mma::run_forward<CudaPath::kPlain>>(
      "plain", mma::SplitPlan(problem, shape).workspace_size());
}

}  // namespace seqkern::cuda
