#include "opencl/attention/parameters.h"

#include <algorithm>
#include <bit>
#include <string_view>

namespace seqkern::opencl::attention {
namespace {

OperandForm form_of(const ConstHeadsView& view, int64_t channels, bool is_paged = false) {
  const bool has_whole_quads = view.channel_stride == 1 &&
                               (channels | view.batch_stride | view.head_stride | view.token_stride) % 4 == 0;
  const bool is_aligned =
      has_whole_quads && reinterpret_cast<uintptr_t>(view.data) % (size_t{4} * view.element_size) == 0;
  return {static_cast<int32_t>(channels), is_aligned, false, false, is_paged};
}

}  // namespace

Divisor::Divisor(int64_t size)
    : shift(30 + static_cast<int32_t>(std::bit_width(static_cast<uint64_t>(size - 1)))) {
  multiplier = static_cast<uint32_t>((int64_t{1} << shift) / size + 1);
}

Extent extent_of(const Sweep& sweep) {
  const AttentionInputs& inputs = *sweep.inputs;
  const int64_t width = sweep.quantity == Quantity::kOut || sweep.quantity == Quantity::kDv ? inputs.value_dim
                                                                                            : inputs.head_dim;
  const bool gathers_rows = sweep.selection.gathers_rows;
  const KeyVisibility& band = inputs.visibility;
  const int64_t queries = sweep.compact_rows >= 0 ? sweep.compact_rows : inputs.q_len;
  const int64_t others = sweep.rows_are_keys() ? queries : inputs.k_len;
  Extent extent{.sequences = sweep.rows_are_keys() && !inputs.packing ? inputs.kv_batch : inputs.batch,
                .heads = inputs.kv_heads,
                .rows = sweep.rows_are_keys() ? inputs.k_len : queries * inputs.group_size(),
                .columns = others,
                .width = width,
                .gathers_rows = gathers_rows,
                .is_packed = static_cast<bool>(inputs.packing),
                .is_paged = inputs.store.is_paged(),
                .is_invariant = inputs.batch_invariant && sweep.quantity == Quantity::kOut,
                .is_decoding = inputs.packing && queries <= inputs.batch};
  if (!gathers_rows && !extent.is_packed && !extent.is_invariant && band.left >= 0 && band.right >= 0)
    extent.columns = lesser(others, lesser(band.left, others) + lesser(band.right, others) + 1);
  return extent;
}

Parameters parameters_of(const Sweep& sweep, const Extent& extent, const Tiling& tiling) {
  const AttentionInputs& inputs = *sweep.inputs;
  const Selection& selection = sweep.selection;
  const KeyVisibility band = selection.gathers_rows ? KeyVisibility{} : inputs.visibility;
  const bool transposed = sweep.rows_are_keys();
  const bool is_compact = sweep.compact_rows >= 0;
  const bool has_two_products = sweep.quantity == Quantity::kDq || sweep.quantity == Quantity::kDk;
  std::array of_queries{form_of(inputs.q, inputs.head_dim), sweep.dout
                                                                ? form_of(sweep.dout, inputs.value_dim)
                                                                : OperandForm{0, true, false, false, false}};
  of_queries[0].is_by_rank = is_compact;
  of_queries[0].is_scaled = static_cast<bool>(inputs.channel_scale);
  const std::array of_keys{form_of(inputs.k, inputs.head_dim, extent.is_paged),
                           form_of(inputs.v, inputs.value_dim, extent.is_paged)};
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  return {.matrices = extent.matrices(),
          .row_count = extent.rows,
          .left = band.left,
          .right = band.right,
          .q_offset = band.q_offset,
          .most_rows = tiling.served.end - 1,
          .worker_rows = tiling.worker_rows,
          .room = narrow(tiling.room),
          .fewest_rows = narrow(tiling.served.begin),
          .fair_splits = narrow(tiling.fair_splits),
          .long_split = narrow(tiling.long_split),
          .kv_heads = narrow(inputs.kv_heads),
          .group = narrow(inputs.group_size()),
          .sources = narrow(transposed ? inputs.batch / inputs.kv_batch * inputs.group_size() : 1),
          .q_len = narrow(inputs.q_len),
          .k_len = narrow(inputs.k_len),
          .packed_count = narrow(extent.is_packed ? extent.sequences : 0),
          .split_columns = narrow(tiling.split_columns),
          .own_workers = narrow(tiling.own_workers),
          .tile_rows = tiling.tile.rows,
          .workers = narrow(tiling.workers),
          .slices = narrow(tiling.slices),
          .most_splits = narrow(tiling.most_splits),
          .width = narrow(extent.width),
          .aligns_last = inputs.packing.aligns_last,
          .rows_are_keys = transposed,
          .row_roles = static_cast<uint8_t>(selection.row_roles),
          .gathers_rows = selection.gathers_rows,
          .band_roles = static_cast<uint8_t>(selection.band_roles),
          .gathers_columns = selection.gathers_columns,
          .result_is_by_rank = is_compact && sweep.quantity == Quantity::kDq,
          .accumulates = sweep.accumulates,
          .scales_result = has_two_products,
          .products = static_cast<uint8_t>(has_two_products ? 2 : 1),
          .scale = static_cast<float>(inputs.scale),
          .softcap = static_cast<float>(inputs.softcap),
          .damping = extent.goes_by_own_lengths()
                         ? 0
                         : 1 / static_cast<float>(std::bit_ceil(static_cast<uint64_t>(inputs.k_len))),
          .row_forms = transposed ? of_keys : of_queries,
          .column_forms = transposed ? of_queries : of_keys};
}

// On a CPU a program of its own would take longer to compile than it saves, so one serves all calls there.
Program tile_program(const char* path, Tile tile, const AttentionInputs& inputs, const Parameters& parameters,
                     const DeviceInfo& device) {
  constexpr DType kAnyType = DType::kBool;
  const auto is_plain = [](const OperandForm& form) { return form.is_aligned && !form.is_scaled; };
  const bool knows_types = device.is_gpu && std::ranges::all_of(parameters.row_forms, is_plain) &&
                           std::ranges::all_of(parameters.column_forms, is_plain);
  const bool serves_any_cache = !device.is_gpu && std::string_view(path) == kForward;
  const bool is_paged = inputs.store.is_paged();
  const bool is_flat = tile.rows <= 16;  // Only there does a bias gain from a program without masks.
  const auto& bias = inputs.distance_bias.table;
  const bool knows_bias = device.is_gpu && is_flat && inputs.distance_bias && bias.channel_stride == 1;
  return Program(path)
      .define("TILE_ROWS", tile.rows)
      .define("TILE_COLUMNS", tile.columns)
      .define("ITEM_COLUMNS", tile.item_columns)
      .define("QUERY_TYPE", knows_types ? inputs.dtype : kAnyType)
      .define("KEY_TYPE", knows_types ? inputs.k.dtype : kAnyType)
      .define("BIAS_TYPE", knows_bias ? bias.dtype : kAnyType)
      .define("MAY_BE_RAGGED", !device.is_gpu || inputs.packing || is_paged || inputs.batch_invariant)
      .define("MAY_BE_MODIFIED", !device.is_gpu || inputs.mask || inputs.distance_bias)
      .define("MAY_BE_MASKED", !device.is_gpu || inputs.mask || !is_flat)
      .define("MAY_BE_PAGED", serves_any_cache || is_paged)
      .define("MAY_HAVE_8_BITS", serves_any_cache || inputs.has_8_bit_keys());
}

}  // namespace seqkern::opencl::attention
