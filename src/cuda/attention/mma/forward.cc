// The choice of the forward's variant and of the number of splits.
#include <algorithm>

#include "backend/workspace.h"
#include "cuda/attention/mma/families.h"
#include "cuda/attention/mma/operands.h"

namespace seqkern::cuda {
namespace mma {
namespace {

// With more rows per matrix, blocks of one warp would read the keys too often.
constexpr int64_t kMostDecodeRows = 32;

int64_t packed_rows(const AttentionInputs& inputs) { return inputs.group_size() * inputs.q_len; }

// The most keys that a tile of queries can see.
int64_t key_span(const AttentionInputs& inputs) {
  const KeyVisibility& visibility = inputs.visibility;
  const auto side = [&](int64_t keys) {
    return keys == KeyVisibility::kUnlimited ? inputs.k_len : lesser(keys, inputs.k_len);
  };
  return lesser(side(visibility.left) + side(visibility.right) + inputs.q_len, inputs.k_len);
}

// Blocks run in waves. A wave takes time in proportion to its blocks, once they are enough to saturate the
// device.
struct Waves {
  int64_t most_blocks;
  int64_t saturating_blocks;

  Waves(const Variant& variant, const DeviceInfo& device) {
    // Fewer bytes in flight leave the memory idle. More do not help, and so more splits only lengthen the
    // merge.
    constexpr int64_t kBytesInFlight = 64 << 10;
    const Tiling tiling = variant.tiling();
    const int64_t resident = resident_blocks(variant, device);
    const int64_t streaming =
        kBytesInFlight / (int64_t{2} * tiling.columns * row_bytes(variant.format, variant.channels));
    most_blocks = resident * device.multiprocessors;
    saturating_blocks =
        (variant.pass == Pass::kDecode ? lesser(streaming, resident) : resident) * device.multiprocessors;
  }

  int64_t time_per_tile(int64_t blocks) const {
    const int64_t last = blocks % most_blocks;
    return blocks - last + (last > 0 ? greater(last, saturating_blocks) : 0);
  }
};

// Picks the count that ends soonest.
int split_count(const Variant& variant, const Work& work, const AttentionInputs& inputs,
                const DeviceInfo& device, int64_t bytes_per_row) {
  constexpr int64_t kWorkspaceLimit = int64_t{30} << 20;
  constexpr int64_t kTilesPerBlockStart = 1;
  constexpr int64_t kTilesPerMerge = 2;
  const Waves waves(variant, device);
  const int64_t tiles = ceil_div(key_span(inputs), variant.tiling().columns);
  const int64_t affordable = kWorkspaceLimit / bytes_per_row / (inputs.batch * inputs.q_heads * inputs.q_len);
  const int64_t most =
      std::min({affordable, tiles, 4 * waves.most_blocks / work.blocks(), int64_t{SplitResults::kMaxCount}});

  const auto time = [&](int64_t count) {
    return waves.time_per_tile(work.blocks() * count) * (ceil_div(tiles, count) + kTilesPerBlockStart) +
           (count > 1 ? kTilesPerMerge * waves.saturating_blocks : 0);
  };
  int best = 1;
  for (int count = 2; count <= most; ++count) {
    if (time(count) < time(best)) best = count;
  }
  return best;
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
  splits.count = split_count(variant, work, problem, device,
                             static_cast<int64_t>(splits.width * sizeof(float) + sizeof(SplitResults::Row)));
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
