#include "opencl/attention/tiling.h"

#include "core/integers.h"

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
  // Global tokens are usually few.
  if (extent.rows <= kFlatTile.rows || extent.gathers_rows)
    return device.local_memory >= kFlatTileMemory ? kFlatTile : kSmallTile;
  const Tile large = extent.width <= kTallTile.columns ? kTallTile : kWideTile;
  const bool fits = device.local_memory >= kLargeTileMemory && device.max_group_size >= large.group_size();
  return fits && extent.rows > large.rows / 2 ? large : kSmallTile;
}

}  // namespace

Tiling choose_tiling(const Extent& extent, const DeviceInfo& device) {
  const Tile tile = choose_tile(extent, device);
  const int64_t slices = greater(ceil_div(extent.width, tile.columns), 1);
  const int64_t tiles = ceil_div(extent.rows, tile.rows);
  const int64_t wanted =
      greater(int64_t{device.compute_units} * tile.groups_per_unit / (extent.matrices * slices), 1);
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
