#include "opencl/attention/tiling.h"

#include <algorithm>

#include "backend/attention/sequence.h"

namespace seqkern::opencl::attention {
namespace {

constexpr Tile kTallTile{128, 64, 8, 4};
constexpr Tile kWideTile{64, 128, 8, 4};
constexpr Tile kFlatTile{16, 128, 4, 4};

constexpr int kLargeTileMemory = 48 * 1024;
constexpr int kFlatTileMemory = 21 * 1024;
constexpr int kMostSplits = 128;
constexpr int kFewestTilesInASplit = 2;

Tile large_tile(const Extent& extent) { return extent.width <= kTallTile.columns ? kTallTile : kWideTile; }

Tile choose_tile(const Extent& extent, int64_t rows, const DeviceInfo& device) {
  // Global tokens are usually few.
  if (rows <= kFlatTile.rows || extent.gathers_rows)
    return device.local_memory >= kFlatTileMemory ? kFlatTile : kSmallTile;
  const Tile large = large_tile(extent);
  const bool fits = device.local_memory >= kLargeTileMemory && device.max_group_size >= large.group_size();
  return fits && rows > large.rows / 2 ? large : kSmallTile;
}

int64_t slices_of(const Extent& extent, Tile tile) {
  return greater(ceil_div(extent.width, tile.columns), 1);
}

// The workers that each of so many matrices needs to fill the device.
int64_t wanted_workers(const Tiling& tiling, int64_t matrices, const DeviceInfo& device) {
  return greater(int64_t{device.compute_units} * tiling.tile.groups_per_unit / (matrices * tiling.slices), 1);
}

int64_t packed_workers(const Extent& extent, const Tiling& tiling) {
  return (extent.sequences + Packing::kMargins) * tiling.own_workers + extent.rows / tiling.worker_rows +
         (extent.is_paged ? 0 : extent.columns / tiling.split_columns);
}

// Gives the columns to workers that would otherwise be idle.
Tiling split_evenly(const Extent& extent, Tiling tiling, const DeviceInfo& device) {
  const Tile tile = tiling.tile;
  const int64_t tiles = ceil_div(extent.rows, tile.rows);
  const int64_t wanted = wanted_workers(tiling, extent.matrices(), device);
  int64_t splits =
      clamped(extent.columns / tile.columns / kFewestTilesInASplit, 1, lesser(wanted, kMostSplits));
  if (!extent.gathers_rows) splits = clamped(wanted / tiles, 1, splits);
  tiling.workers = extent.gathers_rows ? lesser(wanted, tiles * splits) : tiles * splits;
  if (splits == 1) return tiling;
  tiling.most_splits = splits;
  tiling.room = tiling.workers * tile.rows;
  tiling.partial_rows = extent.matrices() * tiling.room;
  tiling.rows_joined = lesser(extent.rows, tiling.workers / 2 * tile.rows);
  return tiling;
}

// A few long sequences among many short ones are split too.
Tiling split_packed(const Extent& extent, Tiling tiling, const DeviceInfo& device) {
  const Tile tile = tiling.tile;
  const int64_t wanted = wanted_workers(tiling, extent.heads, device);
  // Short sequences are mostly one task, for which each has a worker already.
  constexpr int64_t kTilesPerFlatWorker = 8;
  // Tasks of decoding are kept short, so that the last few do not keep the device waiting.
  constexpr int64_t kFlatWaves = 4;
  const bool is_flat = tile.rows == kFlatTile.rows;
  if (is_flat && extent.sequences >= kTilesPerFlatWorker * wanted) {
    tiling.worker_rows *= kTilesPerFlatWorker;
    tiling.workers = packed_workers(extent, tiling);
  }
  const int64_t split_columns = greater(ceil_div(extent.columns, wanted * (is_flat ? kFlatWaves : 1)),
                                        int64_t{kFewestTilesInASplit} * tile.columns);
  if (extent.rows / tile.rows >= wanted || extent.columns / split_columns < 2) return tiling;
  tiling.most_splits = lesser(greater(wanted, 2), kMostSplits);
  tiling.split_columns = split_columns;
  tiling.room = extent.columns / split_columns * tile.rows;
  tiling.partial_rows = extent.heads * tiling.room;
  tiling.rows_joined = ceil_div(extent.rows, extent.sequences);
  tiling.workers = packed_workers(extent, tiling);
  return tiling;
}

// For lengths that only the device knows, or that must not affect each other. Each sequence has the same
// number of workers, which take its tasks in turn.
Tiling split_each(const Extent& extent, Tiling tiling, const DeviceInfo& device) {
  // Decoding gets more workers than fill the device, since a few sequences may have most of the keys.
  constexpr int64_t kUnevenness = 16;
  // Beyond its fair share a sequence only gets more for long tasks, and whole shares of them. So an even
  // batch ends with a full device, and pays for few starts.
  constexpr int64_t kTilesInALongSplit = 4;
  // An invariant sequence is split even in a full batch, so its partial results must be small.
  constexpr int64_t kColumnsPerPartialRow = 4;
  constexpr int64_t kMostPartialRows = 8192;

  const Tile tile = tiling.tile;
  const int64_t rows = lesser(extent.rows, tiling.served.end - 1);
  const int64_t tiles = ceil_div(rows, tile.rows);
  const int64_t split_columns = greater(int64_t{kFewestTilesInASplit} * tile.columns,
                                        extent.is_invariant ? kColumnsPerPartialRow * tile.rows : 0);
  const int64_t most_tasks = extent.columns / split_columns;
  const int64_t alone = lesser(wanted_workers(tiling, extent.heads, device), most_tasks);
  const int64_t share = wanted_workers(tiling, extent.heads, device) *
                        (rows <= kFlatTile.rows || extent.is_decoding ? kUnevenness : 1) / extent.sequences;
  const int64_t fair = greater(wanted_workers(tiling, extent.heads, device) / extent.sequences, 1);
  const int64_t long_split = kTilesInALongSplit * tile.columns;
  const int64_t workers =
      greater(std::min({share, alone, ceil_div(extent.columns, fair * long_split) * fair}), 1);
  const int64_t splits = lesser(extent.is_invariant ? alone : workers, kMostSplits);
  const int64_t room = std::min({extent.is_invariant ? kMostPartialRows / extent.heads : workers * tile.rows,
                                 most_tasks * lesser(rows, tile.rows), splits * rows});
  // The rows of other launches need no workers.
  if (tiling.served.end < INT64_MAX) tiling.worker_rows = INT64_MAX;
  if (splits > 1 && room >= 2 * (extent.is_packed ? greater(tiling.served.begin, 1) : rows)) {
    const bool lie_end_to_end = extent.is_packed && !extent.is_paged;
    tiling.most_splits = splits;
    tiling.split_columns = split_columns;
    tiling.fair_splits = extent.is_invariant ? 0 : fair;
    tiling.long_split = long_split;
    tiling.room = room;
    tiling.partial_rows = extent.heads * (lie_end_to_end ? most_tasks * tile.rows : extent.sequences * room);
    tiling.rows_joined = extent.is_packed ? lesser(ceil_div(extent.rows, extent.sequences), tile.rows) : rows;
    if (!lie_end_to_end) tiling.own_workers = workers;
  }
  tiling.workers =
      extent.is_packed ? packed_workers(extent, tiling) : clamped(workers, tiles, tiles * tiling.most_splits);
  return tiling;
}

// A launch for each tile that some of the packed sequences may need.
std::vector<Tiling> tile_each(const Extent& extent, const DeviceInfo& device) {
  std::vector<Tiling> tilings;
  int64_t fewest_rows = 1;
  for (const int64_t most_rows :
       {int64_t{kFlatTile.rows}, int64_t{large_tile(extent).rows / 2}, INT64_MAX - 1}) {
    if (fewest_rows > extent.rows) break;
    const Tile tile = choose_tile(extent, most_rows, device);
    if (tilings.empty() || tilings.back().tile.rows != tile.rows)
      tilings.push_back({.tile = tile, .slices = slices_of(extent, tile), .served = {fewest_rows, 0}});
    tilings.back().served.end = fewest_rows = most_rows + 1;
  }
  for (Tiling& tiling : tilings) tiling = split_each(extent, tiling, device);
  return tilings;
}

}  // namespace

Tiling whole_rows(const Extent& extent, Tile tile, int64_t slices) {
  constexpr int64_t kUsualGlobalTiles = 4;
  const int64_t tiles = ceil_div(extent.rows, tile.rows);
  Tiling tiling{tile, slices, extent.gathers_rows ? lesser(tiles, kUsualGlobalTiles) : tiles};
  if (extent.is_packed) tiling.workers = packed_workers(extent, tiling);
  return tiling;
}

std::vector<Tiling> choose_tilings(const Extent& extent, const DeviceInfo& device) {
  if (extent.is_packed && (extent.is_invariant || (extent.is_paged && !extent.is_decoding)))
    return tile_each(extent, device);
  const Tile tile =
      choose_tile(extent, extent.is_packed ? ceil_div(extent.rows, extent.sequences) : extent.rows, device);
  const bool is_uneven = extent.is_paged && (extent.is_packed || extent.rows <= kFlatTile.rows);
  const auto split = extent.is_invariant || is_uneven ? split_each
                     : extent.is_packed               ? split_packed
                                                      : split_evenly;
  return {split(extent, whole_rows(extent, tile, slices_of(extent, tile)), device)};
}

}  // namespace seqkern::opencl::attention
