// The tiles that a sweep can be cut into, and how many work-groups share it.
#pragma once

#include <cstdint>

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
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t width;
  bool gathers_rows;
  int64_t packed_count = 0;  // If not 0, this many sequences share the rows and columns of each matrix.
};

struct Tiling {
  Tile tile;
  int64_t slices;       // Of the result's channels. Each computes the scores anew.
  int64_t workers;      // Work-groups for each matrix and slice.
  int64_t most_splits;  // Of a tile of rows' columns, among workers that would otherwise be idle.
  int64_t split_rows;   // The most rows of a matrix that may be split.
  int64_t partial_floats;
  int64_t split_columns = INT32_MAX;  // Packed sequences get a worker more for every so many columns.
};

// Splits no columns.
Tiling whole_rows(const Extent& extent, Tile tile, int64_t slices);

Tiling choose_tiling(const Extent& extent, const DeviceInfo& device);

}  // namespace seqkern::opencl::attention
