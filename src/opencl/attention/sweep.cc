#include "opencl/attention/sweep.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

#include "backend/attention/query_terms.h"
#include "opencl/attention/rows.h"

namespace seqkern::opencl::attention {
namespace {

constexpr const char* kForward = "attention/forward.cl";

struct OperandForm {
  int32_t channels;
  int32_t is_aligned;  // Any four channels from a multiple of four on can be loaded at once.
  int32_t is_by_rank;  // A global token's row is its place among them.
  int32_t is_scaled;   // By the scales of the channels.
  int32_t is_paged;
};

// Sweep in sequence.cl.
struct Parameters {
  int64_t matrices;
  int64_t row_count;
  int64_t left, right, q_offset;
  int64_t room, fewest_rows, most_rows, worker_rows;  // As in Tiling.
  int32_t kv_heads;
  int32_t group;    // Query heads for each key head.
  int32_t sources;  // The items and heads whose columns a row sees.
  int32_t q_len, k_len;
  int32_t packed_count;                             // 0 for a dense batch.
  int32_t aligns_last, split_columns, own_workers;  // As in Packing and Tiling.
  int32_t rows_are_keys, row_roles, gathers_rows, band_roles, gathers_columns;
  int32_t tile_rows, workers, slices, most_splits;
  int32_t width;  // The result's channels.
  int32_t result_is_by_rank, accumulates;
  int32_t scales_result;  // As q is scaled.
  int32_t products;       // That make a tile: q with k, and then dout with v.
  float scale, softcap;
  // Keeps the forward's weights to a sum of 1, and so their sum with the largest values finite. 0 leaves it
  // to each sequence's own length.
  float damping;
  std::array<OperandForm, 2> row_forms, column_forms;
};

bool rows_are_keys(const Sweep& sweep) {
  return sweep.quantity == Quantity::kDk || sweep.quantity == Quantity::kDv;
}

Extent extent_of(const Sweep& sweep) {
  const AttentionInputs& inputs = *sweep.inputs;
  const int64_t width = sweep.quantity == Quantity::kOut || sweep.quantity == Quantity::kDv ? inputs.value_dim
                                                                                            : inputs.head_dim;
  const bool gathers_rows = sweep.selection.gathers_rows;
  const KeyVisibility& band = inputs.visibility;
  const int64_t queries = sweep.compact_rows >= 0 ? sweep.compact_rows : inputs.q_len;
  const int64_t others = rows_are_keys(sweep) ? queries : inputs.k_len;
  Extent extent{.sequences = rows_are_keys(sweep) && !inputs.packing ? inputs.kv_batch : inputs.batch,
                .heads = inputs.kv_heads,
                .rows = rows_are_keys(sweep) ? inputs.k_len : queries * inputs.group_size(),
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

OperandForm form_of(const ConstHeadsView& view, int64_t channels, bool is_paged = false) {
  const bool has_whole_quads = view.channel_stride == 1 &&
                               (channels | view.batch_stride | view.head_stride | view.token_stride) % 4 == 0;
  const bool is_aligned =
      has_whole_quads && reinterpret_cast<uintptr_t>(view.data) % (size_t{4} * view.element_size) == 0;
  return {static_cast<int32_t>(channels), is_aligned, false, false, is_paged};
}

Parameters parameters_of(const Sweep& sweep, const Extent& extent, const Tiling& tiling) {
  const AttentionInputs& inputs = *sweep.inputs;
  const Selection& selection = sweep.selection;
  const KeyVisibility band = selection.gathers_rows ? KeyVisibility{} : inputs.visibility;
  const bool transposed = rows_are_keys(sweep);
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
          .room = tiling.room,
          .fewest_rows = tiling.served.begin,
          .most_rows = tiling.served.end - 1,
          .worker_rows = tiling.worker_rows,
          .kv_heads = narrow(inputs.kv_heads),
          .group = narrow(inputs.group_size()),
          .sources = narrow(transposed ? inputs.batch / inputs.kv_batch * inputs.group_size() : 1),
          .q_len = narrow(inputs.q_len),
          .k_len = narrow(inputs.k_len),
          .packed_count = narrow(extent.is_packed ? extent.sequences : 0),
          .aligns_last = inputs.packing.aligns_last,
          .split_columns = narrow(tiling.split_columns),
          .own_workers = narrow(tiling.own_workers),
          .rows_are_keys = transposed,
          .row_roles = selection.row_roles,
          .gathers_rows = selection.gathers_rows,
          .band_roles = selection.band_roles,
          .gathers_columns = selection.gathers_columns,
          .tile_rows = tiling.tile.rows,
          .workers = narrow(tiling.workers),
          .slices = narrow(tiling.slices),
          .most_splits = narrow(tiling.most_splits),
          .width = narrow(extent.width),
          .result_is_by_rank = is_compact && sweep.quantity == Quantity::kDq,
          .accumulates = sweep.accumulates,
          .scales_result = has_two_products,
          .products = has_two_products ? 2 : 1,
          .scale = static_cast<float>(inputs.scale),
          .softcap = static_cast<float>(inputs.softcap),
          .damping = extent.goes_by_own_lengths()
                         ? 0
                         : 1 / static_cast<float>(std::bit_ceil(static_cast<uint64_t>(inputs.k_len))),
          .row_forms = transposed ? of_keys : of_queries,
          .column_forms = transposed ? of_queries : of_keys};
}

// Launches a kernel whose parameters begin with WALK and RULES.
template <class... Values>
void launch_tiles(const Queue& queue, const char* path, const char* kernel_name, Tile tile, int64_t groups,
                  const AttentionInputs& inputs, const Parameters& parameters, const Prepared& prepared,
                  const Values&... values) {
  const auto is_plain = [](const OperandForm& form) { return form.is_aligned && !form.is_scaled; };
  const bool only_aligned_f32 = inputs.dtype == DType::kF32 &&
                                std::ranges::all_of(parameters.row_forms, is_plain) &&
                                std::ranges::all_of(parameters.column_forms, is_plain);
  Program program(path);
  program.define("TILE_ROWS", tile.rows)
      .define("TILE_COLUMNS", tile.columns)
      .define("ITEM_COLUMNS", tile.item_columns);
  // On a CPU a program of its own would take longer to compile than it saves.
  program.define("ONLY_ALIGNED_F32", queue.device().is_gpu && only_aligned_f32);
  program.define("MAY_BE_RAGGED", !queue.device().is_gpu || inputs.packing || inputs.store.is_paged() ||
                                      inputs.batch_invariant);
  program.define("MAY_BE_PAGED",
                 queue.device().is_gpu ? inputs.store.is_paged() : std::string_view(path) == kForward);
  queue.launch(program, kernel_name, {groups, tile.group_size()}, parameters, prepared.q_offsets,
               prepared.kv_lengths, prepared.q_starts, prepared.kv_starts, prepared.token_index,
               prepared.packed_workers, inputs.mask, inputs.dropout, prepared.scales, values...);
}

std::vector<Tiling> tilings_of(const Sweep& sweep, const Extent& extent, const DeviceInfo& device) {
  if (extent.rows == 0) return {};
  // One tile serves all sizes: the pass is usually idle, and each other tile would be a program to compile.
  if (sweep.quantity == Quantity::kTerms) return {whole_rows(extent, kSmallTile, 1)};
  return choose_tilings(extent, device);
}

void launch_tiling(const Queue& queue, const Sweep& sweep, const Extent& extent, const Tiling& tiling,
                   const Prepared& prepared) {
  const Parameters parameters = parameters_of(sweep, extent, tiling);
  const AttentionInputs& inputs = *sweep.inputs;
  const auto walk_rows = [&](const char* kernel_name, int64_t work_items, const auto&... values) {
    launch_on_rows(queue, kernel_name, work_items, parameters, prepared.q_offsets, prepared.kv_lengths,
                   prepared.q_starts, prepared.kv_starts, prepared.token_index, nullptr, values...);
  };
  const auto walk_tiles = [&](const char* path, const char* kernel_name, const auto&... values) {
    launch_tiles(queue, path, kernel_name, tiling.tile, extent.matrices() * tiling.slices * tiling.workers,
                 inputs, parameters, prepared, values...);
  };
  const auto launch = [&](const char* path, const char* kernel_name, const auto&... operands) {
    walk_tiles(path, kernel_name, sweep.result, sweep.lse, sweep.remainder, prepared.partials, operands...);
  };
  if (extent.is_packed) walk_rows("list_workers", tiling.workers, prepared.packed_workers);
  if (sweep.quantity == Quantity::kOut) {
    const KeyStore& store = prepared.store;
    launch(kForward, "attend", inputs.q, inputs.k, inputs.v, store.pages, store.row_bytes,
           static_cast<int32_t>(store.page_size), static_cast<int32_t>(store.pool_pages));
  } else if (sweep.quantity == Quantity::kTerms) {
    walk_tiles("attention/refine.cl", "refine", inputs.q, inputs.k, sweep.dout, inputs.v,
               prepared.query_terms, Refinement(static_cast<const AttentionBackwardProblem&>(inputs)));
  } else if (rows_are_keys(sweep)) {
    launch("attention/backward.cl", "sum_gradient", inputs.k, inputs.q, inputs.v, sweep.dout,
           prepared.query_terms);
  } else {
    launch("attention/backward.cl", "sum_gradient", inputs.q, inputs.k, sweep.dout, inputs.v,
           prepared.query_terms);
  }
  const int64_t matrices = extent.sequences * extent.heads;
  walk_rows("join_splits", matrices * tiling.rows_joined * (extent.width + 1), sweep.result, sweep.lse,
            sweep.remainder, prepared.partials, matrices, tiling.rows_joined,
            sweep.quantity == Quantity::kOut);
}

}  // namespace

Scratch scratch_of(std::span<const Sweep> sweeps, const DeviceInfo& device) {
  Scratch scratch;
  for (const Sweep& sweep : sweeps) {
    const Extent extent = extent_of(sweep);
    for (const Tiling& tiling : tilings_of(sweep, extent, device)) {
      if (extent.is_packed) scratch.packed_workers = greater(scratch.packed_workers, 4 * tiling.workers);
      scratch.partials = greater(scratch.partials, tiling.partial_rows * (extent.width + 2));
    }
  }
  return scratch;
}

void launch_sweep(const Queue& queue, const Sweep& sweep, const Prepared& prepared) {
  const Extent extent = extent_of(sweep);
  for (const Tiling& tiling : tilings_of(sweep, extent, queue.device()))
    launch_tiling(queue, sweep, extent, tiling, prepared);
}

void launch_mask_gradient(const Queue& queue, const AttentionBackwardProblem& problem,
                          const Prepared& prepared) {
  constexpr Tile kTile = kSmallTile;
  const HeadsView& dmask = problem.dmask;
  const std::array<int64_t, 4> sizes{problem.batch, problem.q_heads, ceil_div(problem.q_len, kTile.rows),
                                     ceil_div(problem.k_len, kTile.columns)};
  const std::array strides{dmask.batch_stride, dmask.head_stride, dmask.token_stride, dmask.channel_stride};
  struct {
    std::array<int64_t, 4> owned, summed;
  } axes{};
  int64_t groups = 1;
  for (int axis = 0; axis < 4; ++axis) {
    groups *= axes.owned[axis] = strides[axis] == 0 ? 1 : sizes[axis];
    axes.summed[axis] = sizes[axis] / axes.owned[axis];
  }
  const Sweep like_dq{.inputs = &problem, .quantity = Quantity::kDq, .result = {}, .dout = problem.dout};
  const Parameters parameters =
      parameters_of(like_dq, extent_of(like_dq), whole_rows(extent_of(like_dq), kTile, 1));
  launch_tiles(queue, "attention/mask_gradient.cl", "sum_mask_gradient", kTile, groups, problem, parameters,
               prepared, problem.q, problem.k, problem.dout, problem.v, prepared.query_terms, axes, dmask);
}

}  // namespace seqkern::opencl::attention
