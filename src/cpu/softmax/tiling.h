// Cuts a softmax, by the shapes alone, into tiles that stay in the cache from one sweep to the next.
//
// A group is some neighbouring rows, and a tile is a range of their positions. It is held as lines of whole
// vectors, either along the rows (a line is a row) or across them (a line is a position, and a lane a row).
#pragma once

#include "backend/softmax_geometry.h"
#include "cpu/softmax/lines.h"

namespace seqkern::cpu::SEQKERN_ISA {

struct Group {
  SoftmaxOffsets start;
  int64_t first_row;  // As the geometry counts them.
  int64_t rows;
  int64_t padding_rows;  // They follow the others.
};

// All that a sweep needs to know of a tile.
struct Sheet : Extent {
  bool across;
  int64_t width;  // The count, rounded up to whole vectors.
  // A sweep takes vectors side by side up to here. If the line goes on, a last vector ends with it and
  // overlaps the one before. Only a line that is shorter than a vector needs padding.
  int64_t whole;

  bool overlaps() const { return whole < count; }
  bool needs_padding() const { return whole > count; }
};

struct Tile : Sheet {
  const Group& group;
  Range positions;
  SoftmaxOffsets start;
};

template <class Real>
class SoftmaxTiling {
  static constexpr int64_t kTileElements = 16384 / sizeof(Real);
  // A row's exponentials wait in the second-level cache for its sum. A longer row is read twice.
  static constexpr int64_t kMostKept = (1 << 20) / sizeof(Real);
  static constexpr int64_t kSpanElements = 1 << 16;

 public:
  // That many inputs share the first-level cache between sweeps.
  SoftmaxTiling(const SoftmaxGeometry& shape, int inputs) : geometry(shape) {
    choose_orientation();
    const int64_t length = geometry.length;
    if (across) {
      // Wide lines are long runs of memory, and narrow ones let whole rows be kept. The tile may fill the
      // second-level cache, as its few numbers per row would cost too much with only a few positions.
      const int64_t kept_width = round_down(kMostKept / 2 / length, 32);
      const int64_t wanted =
          length > kMostKept / 32 ? 512 : clamped(kept_width, 32, length > 128 ? 256 : 512);
      group_rows = even_share(lane().size, greater(wanted, round_down(kTileElements / 2 / length, 32)));
      tile_positions =
          even_share(length, greater(64, 4 * kTileElements / round_up(group_rows, kLanes<Real>)));
    } else {
      // Where rows share cache lines, a tile takes several of them however long they are.
      const bool is_interleaved =
          geometry.rank > geometry.row_rank + 1 || reach(lane()) < reach(geometry.along());
      const int64_t wanted =
          greater(kTileElements / inputs / round_up(length, kLanes<Real>),
                  is_interleaved ? clamped(round_down(kMostKept / 2 / length, 16), 16, 64) : 1);
      group_rows = lesser(lane().size, wanted > kLanes<Real> ? round_down(wanted, kLanes<Real>) : wanted);
      tile_positions = even_share(length, round_up(kTileElements / group_rows, 64));
    }
    padded_rows = round_up(group_rows, kLanes<Real>);
    pitch = round_up(across ? group_rows : tile_positions, kLanes<Real>);
    // Keeps a column from crowding into a few cache sets.
    if (pitch % 256 == 0 && (across || group_rows > 8)) pitch += 16;
    tile_size = pitch * (across ? tile_positions : group_rows);
    tiles = ceil_div(length, tile_positions);
    span_tiles = tiles * tile_size <= kMostKept + kMostKept / 8 ? tiles : ceil_div(kSpanElements, tile_size);
    spans = ceil_div(tiles, span_tiles);
    lane_groups_ = ceil_div(lane().size, group_rows);
    groups = geometry.rows / lane().size * lane_groups_;
  }

  // The row dimension that a group runs along.
  const SoftmaxDimension& lane() const { return geometry.dimensions[lane_dimension]; }

  Group group(int64_t number) const {
    Group found{};
    int64_t coordinates[SoftmaxGeometry::kMaxLimits] = {};
    int64_t rows_per_step = 1;
    for (int d = geometry.row_rank - 1; d >= 0; --d) {
      const SoftmaxDimension& dimension = geometry.dimensions[d];
      const int64_t steps = d == lane_dimension ? lane_groups_ : dimension.size;
      int64_t index = d == 0 ? number : number % steps;
      if (d > 0) number /= steps;
      if (d == lane_dimension) {
        index *= group_rows;
        found.rows = lesser(group_rows, dimension.size - index);
      }
      found.start = found.start.plus(dimension.stride, index);
      found.first_row += index * rows_per_step;
      rows_per_step *= dimension.size;
      if (dimension.limit >= 0) coordinates[dimension.limit] += index * dimension.logical_step;
    }
    const int64_t all_rows = found.rows;
    for (int limit = 0; limit < geometry.limit_count; ++limit) {
      const int64_t room = geometry.limits[limit] - coordinates[limit];
      if (room <= 0) found.rows = 0;
      if (room > 0 && limit == lane().limit)
        found.rows = lesser(found.rows, ceil_div(room, lane().logical_step));
    }
    found.padding_rows = all_rows - found.rows;
    return found;
  }

  Tile tile(const Group& of, int64_t number) const {
    const Range positions{number * tile_positions, lesser((number + 1) * tile_positions, geometry.length)};
    return {sheet_of(extent_of(of.rows, positions.size())), of, positions,
            number == 0 ? of.start : of.start.plus(geometry.position(positions.begin))};
  }

  Sheet sheet_of(Extent extent) const {
    const int64_t width = round_up(extent.count, kLanes<Real>);
    return {extent, across, width, greater(round_down(extent.count, kLanes<Real>), kLanes<Real>)};
  }

  Extent extent_of(int64_t rows, int64_t positions) const {
    return across ? Extent{positions, rows} : Extent{rows, positions};
  }

  Lines lines_at(const void* data, DType dtype, int64_t offset, int64_t row_stride,
                 int64_t axis_stride) const {
    return {static_cast<std::byte*>(const_cast<void*>(data)) + offset * size_of(dtype), dtype,
            across ? axis_stride : row_stride, across ? row_stride : axis_stride};
  }

  const SoftmaxGeometry& geometry;
  bool across = false;
  int lane_dimension = 0;
  int64_t group_rows;
  int64_t padded_rows;  // Rounded up to whole vectors.
  int64_t groups;
  int64_t tile_positions;
  int64_t pitch;
  int64_t tile_size;
  int64_t tiles;  // In a group.
  // A group that is too long to keep is split into spans of tiles, which threads can share.
  int64_t span_tiles;
  int64_t spans;

 private:
  static int64_t reach(const SoftmaxDimension& dimension) {
    const SoftmaxOffsets& stride = dimension.stride;
    return __builtin_labs(stride.source) + __builtin_labs(stride.gradient) + __builtin_labs(stride.result);
  }

  // The size of equal parts of at most `most`, in whole cache lines unless there is only one.
  static int64_t even_share(int64_t size, int64_t most) {
    return lesser(size, round_up(ceil_div(size, ceil_div(size, most)), 32));
  }

  void choose_orientation() {
    constexpr int64_t kFewestLanes = lesser(kLanes<Real>, 8);
    lane_dimension = geometry.row_rank - 1;
    const bool is_short = geometry.length < kFewestLanes;
    // A few rows of a few elements would make a tile that is all overhead.
    for (int d = geometry.row_rank - 2; d >= 0 && lane().size < kFewestLanes && geometry.length < 64; --d) {
      if (geometry.dimensions[d].size > lane().size) lane_dimension = d;
    }
    across = lane().size >= kFewestLanes && (is_short || reach(lane()) < reach(geometry.along()));
  }

  int64_t lane_groups_;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
