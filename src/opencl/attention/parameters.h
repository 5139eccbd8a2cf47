// What the kernels that work on tiles are told, and the programs that they come from.
#pragma once

#include <array>
#include <cstdint>

#include "opencl/attention/sweep.h"

namespace seqkern::opencl::attention {

inline constexpr const char* kForward = "attention/forward.cl";

struct OperandForm {
  int32_t channels;
  bool is_aligned;  // Any four channels from a multiple of four on can be loaded at once.
  bool is_by_rank;  // A global token's row is its place among them.
  bool is_scaled;   // By the scales of the channels.
  bool is_paged;
};

// Sweep in sequence.cl.
struct Parameters {
  int64_t matrices;
  int64_t row_count;
  int64_t left, right, q_offset;
  int64_t most_rows, worker_rows;  // These six are as in Tiling.
  int32_t room, fewest_rows, fair_splits, long_split;
  int32_t kv_heads;
  int32_t group;    // Query heads for each key head.
  int32_t sources;  // The items and heads whose columns a row sees.
  int32_t q_len, k_len;
  int32_t packed_count;                                                         // 0 for a dense batch.
  int32_t split_columns, own_workers, tile_rows, workers, slices, most_splits;  // As in Tiling.
  int32_t width;                                                                // The result's channels.
  bool aligns_last;                                                             // As in Packing.
  bool rows_are_keys;
  uint8_t row_roles, gathers_rows, band_roles, gathers_columns;  // As in Selection.
  bool result_is_by_rank, accumulates;
  bool scales_result;  // As q is scaled.
  uint8_t products;    // That make a tile: q with k, and then dout with v.
  float scale, softcap;
  // Keeps the forward's weights to a sum of 1, and so their sum with the largest values finite. 0 leaves it
  // to each sequence's own length.
  float damping;
  std::array<OperandForm, 2> row_forms, column_forms;
};

// A token, which is below 2^30, divided by a size is token * multiplier >> shift.
struct Divisor {
  uint32_t multiplier;
  int32_t shift;

  explicit Divisor(int64_t size);
};

struct ModifierSizes {
  Divisor mask_queries, mask_keys;
  MaskMap::Shape map;
  int32_t reach;
};

Extent extent_of(const Sweep& sweep);
Parameters parameters_of(const Sweep& sweep, const Extent& extent, const Tiling& tiling);
Program tile_program(const char* path, Tile tile, const AttentionInputs& inputs, const Parameters& parameters,
                     const DeviceInfo& device);

// Launches a kernel whose parameters begin with WALK and RULES.
template <class... Values>
void launch_tiles(const Queue& queue, const char* path, const char* kernel_name, Tile tile, int64_t groups,
                  const AttentionInputs& inputs, const Parameters& parameters, const Prepared& prepared,
                  const Values&... values) {
  const MaskMap& map = parameters.rows_are_keys ? prepared.maps.by_keys : prepared.maps.by_queries;
  const ModifierSizes sizes{Divisor(inputs.mask_queries), Divisor(inputs.mask_keys), map.shape,
                            static_cast<int32_t>(inputs.distance_bias.reach)};
  queue.launch(tile_program(path, tile, inputs, parameters, queue.device()), kernel_name,
               {groups, tile.group_size()}, parameters, prepared.q_offsets, prepared.kv_lengths,
               prepared.q_starts, prepared.kv_starts, prepared.token_index, prepared.packed_workers,
               inputs.mask, inputs.distance_bias.table, sizes, map.words, inputs.dropout, prepared.scales,
               values...);
}

}  // namespace seqkern::opencl::attention
