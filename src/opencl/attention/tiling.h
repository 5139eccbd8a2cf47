// The tiles that a sweep can be cut into, and how many work-groups share it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/integers.h"
#include "opencl/device.h"

namespace seqkern::opencl::attention {

// A tile of scores. A work-group sums as many of the result's channels as the tile has columns.
struct Tile {
  int rows;
  int columns;
  int item_columns;
  int groups_per_unit;  // Enough to keep a compute unit busy.

  int group_size() const { return rows / 8 * columns / item_columns; }
};

// Fits 64 work-items and 16 KiB of local memory.
inline constexpr Tile kSmallTile{32, 64, 4, 8};

// The sizes of one sweep. Where rows are gathered on the device, `rows` is only their most.
struct Extent {
  int64_t sequences;
  int64_t heads;
  int64_t rows;
  int64_t columns;
  int64_t width;
  bool gathers_rows = false;
  bool is_packed = false;     // The rows are those of all sequences together, as are columns without pages.
  bool is_paged = false;      // The columns are then only a sequence's most.
  bool is_invariant = false;  // A sequence's tile and splits must follow from its own lengths alone.
  bool is_decoding = false;   // Packed sequences have no more queries than one each would make.

  bool goes_by_own_lengths() const { return is_paged || is_invariant; }

  // Packed sequences share the workers of one matrix for each head.
  int64_t matrices() const { return is_packed ? heads : sequences * heads; }
};

// One launch.
struct Tiling {
  Tile tile;
  int64_t slices;       // Of the result's channels. Each computes the scores anew.
  int64_t workers = 0;  // Work-groups for each matrix and slice.

  int64_t most_splits = 1;  // Of a tile of rows' columns.
  // A sequence may have a task for every so many columns that it sees, and otherwise one for each worker.
  int64_t split_columns = INT32_MAX;
  // If not 0, its tasks are also at most its least multiple that keeps them to `long_split` columns.
  int64_t fair_splits = 0;
  int64_t long_split = 0;
  int64_t room = 0;               // The most rows of partial results for one sequence and head.
  int64_t partial_rows = 0;       // For all of them.
  int64_t rows_joined = 0;        // Side by side, in each.
  Range served = {0, INT64_MAX};  // Packed sequences with other numbers of rows are left to another launch.
  int64_t own_workers = 1;        // A packed sequence has these, and one more for every `worker_rows` rows.
  int64_t worker_rows = tile.rows;
};

// Splits no columns.
Tiling whole_rows(const Extent& extent, Tile tile, int64_t slices);

// The launches use the same partial results in turn.
std::vector<Tiling> choose_tilings(const Extent& extent, const DeviceInfo& device);

}  // namespace seqkern::opencl::attention
