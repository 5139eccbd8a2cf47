#include "opencl/attention/tiling.h"

#include "backend/attention/sequence.h"

namespace seqkern::opencl::attention {
namespace {

constexpr Tile kTallTile{128, 64, 8, 4};
constexpr Tile kWideTile{64, 128, 8, 4};
constexpr Tile kFlatTile{16, 128, 4, 4};

constexpr int kLargeTileMemory = 48 * 1024;
constexpr int kFlatTileMemory = 20 * 1024;
constexpr int kMostSplits = 128;
constexpr int kFewestTilesInASplit = 2;

Tile choose_tile(const Extent& extent, const DeviceInfo& device) {
  const int64_t rows = ceil_div(extent.rows, greater(extent.packed_count, 1));
  // Global tokens are usually few.
  if (rows <= kFlatTile.rows || extent.gathers_rows)
    return device.local_memory >= kFlatTileMemory ? kFlatTile : kSmallTile;
  const Tile large = extent.width <= kTallTile.columns ? kTallTile : kWideTile;
  const bool fits = device.local_memory >= kLargeTileMemory && device.max_group_size >= large.group_size();
  return fits && rows > large.rows / 2 ? large : kSmallTile;
}

// A few long sequences among many short ones are split too.
Tiling split_packed(const Extent& extent, Tiling tiling, int64_t wanted) {
  const Tile tile = tiling.tile;
  if (extent.rows / tile.rows >= wanted) return tiling;
  tiling.split_columns =
      greater(ceil_div(extent.columns, wanted), int64_t{kFewestTilesInASplit} * tile.columns);
  const int64_t partial_tiles = extent.columns / tiling.split_columns;
  tiling.workers += partial_tiles;
  tiling.most_splits = kMostSplits;
  tiling.split_rows = partial_tiles * tile.rows;
  tiling.partial_floats = extent.matrices * tiling.split_rows * (extent.width + 2);
  return tiling;
}

}  // namespace

Tiling whole_rows(const Extent& extent, Tile tile, int64_t slices) {
  constexpr int64_t kUsualGlobalTiles = 4;
  const int64_t tiles = ceil_div(extent.rows, tile.rows);
  if (extent.packed_count > 0)
    return {tile, slices, tiles + extent.packed_count + Packing::kMargins, 1, 0, 0};
  return {tile, slices, extent.gathers_rows ? lesser(tiles, kUsualGlobalTiles) : tiles, 1, 0, 0};
}

Tiling choose_tiling(const Extent& extent, const DeviceInfo& device) {
  const Tile tile = choose_tile(extent, device);
  const int64_t slices = greater(ceil_div(extent.width, tile.columns), 1);
  const int64_t tiles = ceil_div(extent.rows, tile.rows);
  const int64_t wanted =
      greater(int64_t{device.compute_units} * tile.groups_per_unit / (extent.matrices * slices), 1);
  if (extent.packed_count > 0) return split_packed(extent, whole_rows(extent, tile, slices), wanted);
  int64_t splits =
      clamped(extent.columns / tile.columns / kFewestTilesInASplit, 1, lesser(wanted, kMostSplits));
  if (!extent.gathers_rows) splits = clamped(wanted / tiles, 1, splits);
  const int64_t workers = extent.gathers_rows ? lesser(wanted, tiles * splits) : tiles * splits;
  if (splits == 1) return {tile, slices, workers, 1, 0, 0};
  return {tile,
          slices,
          workers,
          splits,
          lesser(extent.rows, workers / 2 * tile.rows),
          extent.matrices * workers * tile.rows * (extent.width + 2)};
}

}  // namespace seqkern::opencl::attention
