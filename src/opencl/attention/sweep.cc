#include "opencl/attention/sweep.h"

#include <vector>

#include "backend/attention/query_terms.h"
#include "opencl/attention/parameters.h"
#include "opencl/attention/rows.h"

namespace seqkern::opencl::attention {
namespace {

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
    launch(kForward, "attend", inputs.q, inputs.k, inputs.v, prepared.sinks, store.pages, store.row_bytes,
           static_cast<int32_t>(store.page_size), static_cast<int32_t>(store.pool_pages), inputs.k_scale.rows,
           inputs.k_scale.all, inputs.v_scale.rows, inputs.v_scale.all);
  } else if (sweep.quantity == Quantity::kTerms) {
    walk_tiles("attention/refine.cl", "refine", inputs.q, inputs.k, sweep.dout, inputs.v, prepared.sinks,
               prepared.query_terms, Refinement(static_cast<const AttentionBackwardProblem&>(inputs)));
  } else if (sweep.rows_are_keys()) {
    launch("attention/backward.cl", "sum_gradient", inputs.k, inputs.q, inputs.v, sweep.dout,
           prepared.query_terms);
  } else {
    launch("attention/backward.cl", "sum_gradient", inputs.q, inputs.k, sweep.dout, inputs.v,
           prepared.query_terms);
  }
  const int64_t matrices = extent.sequences * extent.heads;
  const auto lanes = static_cast<int32_t>(greater(ceil_div(extent.width, 4), 1));
  walk_rows("join_splits", matrices * tiling.rows_joined * lanes, sweep.result, sweep.lse, sweep.remainder,
            prepared.partials, matrices, tiling.rows_joined, lanes, sweep.quantity == Quantity::kOut);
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

}  // namespace seqkern::opencl::attention
