#include "gpu/softmax/tiling.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "core/integers.h"

namespace seqkern::gpu {
namespace {

int bits_for(int64_t count) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1))); }

bool has_aligned_results(const SoftmaxGeometry& geometry, int width) {
  return std::all_of(geometry.dimensions, geometry.dimensions + geometry.row_rank,
                     [&](const auto& dimension) { return dimension.stride.result % width == 0; });
}

// Enough neighbouring threads for the accesses of each step to fill a cache line of 128 bytes.
int least_row_lane_bits(const SoftmaxGeometry& geometry, const SoftmaxTiling& tiling) {
  if (tiling.across) return std::min(3, bits_for(geometry.inner().size / tiling.width));
  return tiling.rows_first ? std::min(5, bits_for(geometry.inner().size)) : 0;
}

// Whether `unit` has stride 1 and divides into vectors, as do the other dimensions' strides.
bool has_whole_vectors(const SoftmaxGeometry& geometry, const SoftmaxDimension& unit, int width) {
  return !geometry.has_padding() && unit.size % width == 0 &&
         std::all_of(geometry.dimensions, geometry.dimensions + geometry.rank, [&](const auto& dimension) {
           const SoftmaxOffsets& stride = dimension.stride;
           return &dimension == &unit || (stride.source | stride.gradient | stride.result) % width == 0;
         });
}

}  // namespace

bool has_whole_rows(const SoftmaxGeometry& geometry, int width) {
  return geometry.shape == SoftmaxShape::kRows && has_whole_vectors(geometry, geometry.along(), width);
}

bool has_whole_columns(const SoftmaxGeometry& geometry, int width) {
  return geometry.shape == SoftmaxShape::kColumns && has_whole_vectors(geometry, geometry.inner(), width);
}

void SoftmaxTiling::cut(int64_t most_parts) {
  const int64_t all_steps = ceil_div(vectors, int64_t{1} << axis_lane_bits);
  steps = ceil_div(all_steps, most_parts);
  parts = ceil_div(all_steps, steps);
}

SoftmaxTiling tile_softmax(const SoftmaxGeometry& geometry, bool aligned, const SoftmaxTilingGoals& goals) {
  const SoftmaxDimension& along = geometry.along();
  const bool blocked = geometry.rank > geometry.row_rank + 1;
  const int64_t block = block_length(geometry);

  SoftmaxTiling tiling;
  tiling.width = goals.width;
  tiling.across = aligned && has_whole_columns(geometry, goals.width);
  tiling.rows_first = tiling.across || (geometry.rows > 1 && std::abs(geometry.inner().stride.result) <
                                                                 std::abs(along.stride.result));
  if (!blocked && !tiling.across && along.stride.result == 1 &&
      !(aligned && has_aligned_results(geometry, goals.width))) {
    // Long rows can spare a few lanes to start on a line of the cache.
    tiling.most_early = (geometry.length / goals.width >= 1024 ? 8 : 1) * goals.width - 1;
  }
  const int64_t span = tiling.across ? 1 : blocked ? std::gcd(along.size, goals.width) : goals.width;
  tiling.span_bits = bits_for(span);
  tiling.vectors = ceil_div(geometry.padded_length + tiling.most_early, span);

  const int64_t all_row_lanes = geometry.rows / (tiling.across ? goals.width : 1);
  const int64_t steps = clamped(all_row_lanes * tiling.vectors / goals.busy_threads, 1, goals.steps);
  const int most_bits = bits_for(goals.max_threads);
  const int least_row_bits = std::min(least_row_lane_bits(geometry, tiling), most_bits);
  // Two lanes of a row fill a sector of 32 bytes, and four are better; a step over whole blocks is linear.
  const int64_t least_axis_lanes = greater(tiling.rows_first                     ? 1
                                           : tiling.vectors > 16                 ? 4
                                           : tiling.vectors > goals.lone_vectors ? 2
                                                                                 : 1,
                                           lesser(block / span, 8));
  tiling.axis_lane_bits = std::min(bits_for(greater(ceil_div(tiling.vectors, steps), least_axis_lanes)),
                                   most_bits - least_row_bits);
  tiling.row_lane_bits =
      std::max(least_row_bits, std::min(bits_for(goals.threads), most_bits) - tiling.axis_lane_bits);
  const int positions = 1 << tiling.step_bits();
  tiling.advance = positions % block == 0 ? positions / block : 0;
  tiling.tiles = ceil_div(geometry.rows, tiling.tile_rows());
  tiling.cut(1);
  return tiling;
}

}  // namespace seqkern::gpu
