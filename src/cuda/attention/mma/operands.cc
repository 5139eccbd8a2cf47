#include "cuda/attention/mma/operands.h"

#include <algorithm>
#include <cstdlib>

namespace seqkern::cuda::mma {

bool fits_indices(const AttentionInputs& inputs) {
  constexpr int64_t kLimit = int64_t{1} << 29;
  constexpr int64_t kFewestRows = 16;
  const int64_t channels = std::max({inputs.head_dim, inputs.value_dim, int64_t{1}});
  const int64_t rows = std::max(inputs.group_size() * inputs.q_len, inputs.k_len);
  const auto blocks = [&](int64_t items, int64_t heads, int64_t tokens) {
    const auto runs = static_cast<double>(ceil_div(tokens, kFewestRows));
    const auto count = static_cast<double>(inputs.packing ? inputs.sequences() : items);
    return (inputs.packing ? runs + count : runs * count) * static_cast<double>(heads) *
           static_cast<double>(ceil_div(channels, kChunkChannels));
  };
  return rows < kLimit && channels < kLimit && inputs.distance_bias.columns() < kLimit &&
         inputs.store.pool_pages < INT32_MAX &&
         blocks(inputs.batch, inputs.q_heads, inputs.q_len) <= INT32_MAX &&
         blocks(inputs.kv_batch, inputs.kv_heads, inputs.k_len) <= INT32_MAX;
}

template <class Problem>
static bool fits_forward_layouts(const Problem& problem) {
  const ConstHeadsView& mask = problem.mask;
  const int64_t mask_step = greater(std::abs(mask.token_stride), std::abs(mask.channel_stride));
  const bool fits_bytes =
      problem.dtype != DType::kF32 && greater(problem.head_dim, problem.value_dim) <= kWholeChannels;
  return (fits_bytes || !problem.has_8_bit_keys()) && mask_step * mask.element_size <= INT32_MAX &&
         (!is_wide(problem) || problem.dtype != DType::kF32) &&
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
  return lesser(side(visibility.left) + side(visibility.right) + most_queries(inputs), inputs.k_len);
}

int64_t resident_blocks(const Variant& variant, const DeviceInfo& device) {
  constexpr int64_t kReservedPerBlock = 1024;
  const auto bytes = static_cast<int64_t>(variant.shared_memory());
  return lesser(variant.tiling().blocks,
                (device.shared_memory + kReservedPerBlock) / (bytes + kReservedPerBlock));
}

Variant variant_of(Pass pass, CudaPath path, const AttentionInputs& inputs) {
  const int64_t widest = std::max(inputs.head_dim, inputs.value_dim);
  const int channels = widest <= 64      ? 64
                       : widest <= 128   ? 128
                       : is_wide(inputs) ? kWideChannels
                                         : kMostTileChannels;
  // This pass is rare enough to do without kernels for 256 channels.
  if (pass == Pass::kBiasGradient && inputs.dtype == DType::kF32 && channels > 128) path = CudaPath::kPlain;
  if (path == CudaPath::kPlain) return {pass, Format::kPlain, kChunkChannels};
  if (inputs.has_8_bit_keys()) return {pass, Format::kF16, is_wide(inputs) ? kWholeChannels : channels, true};
  const Format format = inputs.dtype == DType::kF16    ? Format::kF16
                        : inputs.dtype == DType::kBF16 ? Format::kBF16
                                                       : Format::kF32;
  if (pass == Pass::kMaskGradient) return {pass, format, kChunkChannels};
  return {pass, format, pass == Pass::kBiasGradient && channels > 128 ? kWideChannels : channels};
}

Cut cut_of(const AttentionInputs& inputs, Side side, int tile_rows) {
  return {.side = side,
          .tile_rows = tile_rows,
          .heads = inputs.kv_heads,
          .token_rows = side == Side::kKeys ? 1 : static_cast<int>(inputs.group_size()),
          .has_shared_keys_once = side == Side::kKeys};
}

Blocks blocks_of(const Variant& variant, const AttentionInputs& inputs, const Schedule& schedule,
                 int64_t channels) {
  const int slice = variant.tiling().slice;
  const bool sliced = variant.format == Format::kPlain || slice < variant.channels;
  return Blocks::of(inputs, schedule, sliced ? greater(ceil_div(channels, slice), 1) : 1);
}

Blocks blocks_of(const Variant& variant, const AttentionInputs& inputs, Scheduler& scheduler, Side side,
                 int64_t channels) {
  return blocks_of(variant, inputs, scheduler.add(cut_of(inputs, side, variant.tiling().rows())), channels);
}

}  // namespace seqkern::cuda::mma
