#include "cuda/attention/mma/operands.h"

#include <algorithm>
#include <cstdlib>

namespace seqkern::cuda::mma {

bool fits_indices(const AttentionInputs& inputs) {
  constexpr int64_t kLimit = int64_t{1} << 29;
  constexpr int64_t kFewestRows = 16;
  const int64_t channels = std::max({inputs.head_dim, inputs.value_dim, int64_t{1}});
  const int64_t rows = std::max(inputs.group_size() * inputs.q_len, inputs.k_len);
  const auto blocks = [&](int64_t matrices, int64_t length) {
    return static_cast<double>(matrices) * static_cast<double>(ceil_div(length, kFewestRows)) *
           static_cast<double>(ceil_div(channels, kChunkChannels));
  };
  return rows < kLimit && channels < kLimit &&
         blocks(inputs.batch * inputs.q_heads, inputs.q_len) <= INT32_MAX &&
         blocks(inputs.kv_batch * inputs.kv_heads, inputs.k_len) <= INT32_MAX;
}

template <class Problem>
static bool fits_forward_layouts(const Problem& problem) {
  const ConstHeadsView& mask = problem.mask;
  const int64_t mask_step = greater(std::abs(mask.token_stride), std::abs(mask.channel_stride));
  return mask_step * mask.element_size <= INT32_MAX && std::max(problem.head_dim, problem.value_dim) <= 256 &&
         has_whole_pieces(problem.q, problem.head_dim) && has_whole_pieces(problem.k, problem.head_dim) &&
         has_whole_pieces(problem.v, problem.value_dim) && has_whole_pieces(problem.out, problem.value_dim) &&
         has_whole_pieces(problem.out_remainder, problem.value_dim);
}

bool fits_ampere_layouts(const AttentionProblem& problem) { return fits_forward_layouts(problem); }

// The passes read out in any layout, but a forward that wrote another has rounded its scores otherwise.
bool fits_ampere_layouts(const AttentionBackwardProblem& problem) {
  return fits_forward_layouts(problem) && has_whole_pieces(problem.dout, problem.value_dim) &&
         has_whole_pieces(problem.dq, problem.head_dim) && has_whole_pieces(problem.dk, problem.head_dim) &&
         has_whole_pieces(problem.dv, problem.value_dim);
}

int64_t key_span(const AttentionInputs& inputs) {
  const KeyVisibility& visibility = inputs.visibility;
  const auto side = [&](int64_t keys) {
    return keys == KeyVisibility::kUnlimited ? inputs.k_len : lesser(keys, inputs.k_len);
  };
  return lesser(side(visibility.left) + side(visibility.right) + inputs.q_len, inputs.k_len);
}

int64_t most_splits(const AttentionInputs& inputs) {
  constexpr int64_t kWorkspaceLimit = int64_t{30} << 20;
  const auto slot_bytes = static_cast<int64_t>(SplitResults::width_for(inputs.value_dim) * sizeof(float) +
                                               sizeof(SplitResults::Row));
  return lesser(kWorkspaceLimit / slot_bytes / (inputs.batch * inputs.q_heads * inputs.q_len),
                SplitResults::kMaxCount);
}

int64_t resident_blocks(const Variant& variant, const DeviceInfo& device) {
  constexpr int64_t kReservedPerBlock = 1024;
  const auto bytes = static_cast<int64_t>(variant.shared_memory());
  return lesser(variant.tiling().blocks,
                (device.shared_memory + kReservedPerBlock) / (bytes + kReservedPerBlock));
}

Variant variant_of(Pass pass, CudaPath path, const AttentionInputs& inputs) {
  if (path == CudaPath::kPlain) return {pass, Format::kPlain, kChunkChannels};
  const Format format = inputs.dtype == DType::kF16    ? Format::kF16
                        : inputs.dtype == DType::kBF16 ? Format::kBF16
                                                       : Format::kF32;
  if (pass == Pass::kMaskGradient) return {pass, format, kChunkChannels};
  const int64_t channels = std::max(inputs.head_dim, inputs.value_dim);
  return {pass, format, channels <= 64 ? 64 : channels <= 128 ? 128 : 256};
}

Work work_of(const Variant& variant, const AttentionInputs& inputs, int64_t items, int64_t rows,
             int64_t channels) {
  const Tiling tiling = variant.tiling();
  const bool sliced = variant.format == Format::kPlain || tiling.slice < variant.channels;
  return {.slices = Divisor(sliced ? greater(ceil_div(channels, tiling.slice), 1) : 1),
          .tiles = Divisor(ceil_div(rows, tiling.rows())),
          .heads = Divisor(inputs.kv_heads),
          .splits = Divisor(),
          .items = items,
          .group = Divisor(inputs.group_size())};
}

}  // namespace seqkern::cuda::mma
