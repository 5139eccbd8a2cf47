// One of a call's tensors, tile by tile.
#pragma once

#include "cpu/softmax/sweep.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Memory that will be needed next, addressed as the tile at hand is. Fetching it during that tile's
// arithmetic keeps the memory bus busy.
struct Upcoming {
  uintptr_t address;
  int64_t line_bytes;
  int64_t element_bytes;

  Upcoming in_pairs() const { return {address, line_bytes, 2 * element_bytes}; }

  // For memory that the sweep itself is about to reach.
  Upcoming ahead() const { return {address + 2048, line_bytes, element_bytes}; }

  // GCC takes a function that only prefetches to have no effect, and drops calls that it has not inlined.
  SEQKERN_HOST_INLINE void fetch(int64_t line, int64_t index) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the tensor
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * line_bytes + index * element_bytes), 0,
                       2);
  }
};

template <class Real>
class TiledTensor {
 public:
  using Field = int64_t SoftmaxOffsets::*;

  TiledTensor(const SoftmaxTiling<Real>& tiling, const void* data, DType dtype, Field field)
      : tiling_(tiling),
        geometry_(tiling.geometry),
        field_(field),
        element_bytes_(size_of(dtype)),
        first_(tiling.lines_at(data, dtype, 0, tiling.lane().stride.*field, geometry_.along().stride.*field)),
        is_in_pieces_(geometry_.rank > geometry_.row_rank + 1),
        is_contiguous_(!is_in_pieces_ && first_.stride == 1) {}

  // Lets a result go past the caches if they could not hold it anyway, with the call's other tensors.
  void allow_streaming(int tensors) {
    constexpr int64_t kShortestRun = 1024 / sizeof(Real);  // Its ends may share cache lines with other runs.
    constexpr int64_t kAlignment = kStreamAlignment / sizeof(Real);
    const int64_t count = tiling_.extent_of(tiling_.group_rows, tiling_.tile_positions).count;
    streams_ = first_.dtype == kRealType && is_contiguous_ && count % kLanes<Real> == 0 &&
               (count >= kShortestRun || first_.line_stride == count) &&
               geometry_.rows * geometry_.length > kCacheBytes / tensors / int64_t{sizeof(Real)} &&
               reinterpret_cast<uintptr_t>(first_.data) % kStreamAlignment == 0;
    const SoftmaxDimension& contiguous = tiling_.across ? tiling_.lane() : geometry_.along();
    for (int d = 0; d < geometry_.rank; ++d) {
      const SoftmaxDimension& dimension = geometry_.dimensions[d];
      streams_ &= &dimension == &contiguous || dimension.stride.*field_ % kAlignment == 0;
    }
  }

  bool streams() const { return streams_; }

  // The tile's own memory if a sweep can take vectors of Real from it, and otherwise `other`.
  Matrix<Real> in_place_or(const Tile& tile, Matrix<Real> other) const {
    return first_.dtype == kRealType && can_sweep(tile) ? memory_of<Real>(tile) : other;
  }

  // Calls body(memory) with the tile's own, if that holds 16-bit numbers which a sweep can convert on its
  // way. Returns whether it did.
  template <class Body>
  bool with_halves(const Tile& tile, Body body) const {
    if constexpr (kRealType == DType::kF32) {
      if (element_bytes_ == 2 && can_sweep(tile)) {
        first_.dtype == DType::kBF16 ? body(memory_of<BFloat16>(tile)) : body(memory_of<Float16>(tile));
        return true;
      }
    }
    return false;
  }

  // Sweeps map_rows's values into the tile, by way of `scratch` if it must.
  template <class... Arguments>
  void map(const Tile& tile, Matrix<Real> scratch, const Arguments&... arguments) const {
    if (with_halves(tile, [&](auto halves) { map_rows<Real>(tile, halves, arguments...); })) return;
    const Matrix<Real> target = in_place_or(tile, scratch);
    if (target.data == scratch.data) {
      map_rows<Real>(tile, scratch, arguments...);
      write(tile, scratch);
    } else if (streams_) {
      map_rows<Real, true>(tile, target, arguments...);
    } else {
      map_rows<Real>(tile, target, arguments...);
    }
  }

  // The tile's own memory if its rows are bf16 pairs, a vector or more of them, and otherwise a null matrix.
  Matrix<float> as_pairs(const Tile& tile) const {
    if (first_.dtype != DType::kBF16 || tile.across || !is_contiguous_ || tile.count % 2 != 0 ||
        tile.count < 2 * kLanes<float>)
      return {};
    const Lines lines = lines_at(tile.start);
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(lines.data) % 4 == 0 && (tile.lines == 1 || lines.line_stride % 2 == 0);
    return {is_aligned ? reinterpret_cast<float*>(lines.data) : nullptr, lines.line_stride / 2};
  }

  void read(const Tile& tile, Matrix<Real> target) const {
    for_pieces(
        tile.group.start, tile.group.rows, tile.positions,
        [&](Lines lines, Extent extent, int64_t done) { read_lines(lines, extent, skip(target, done)); });
  }

  void write(const Tile& tile, Matrix<Real> source) const {
    for_pieces(
        tile.group.start, tile.group.rows, tile.positions,
        [&](Lines lines, Extent extent, int64_t done) { write_lines(skip(source, done), extent, lines); });
  }

  void clear_padding(const Group& group) const {
    const auto clear = [](Lines lines, Extent extent, int64_t /*done*/) { clear_lines(lines, extent); };
    for_pieces(group.start, group.rows, {geometry_.length, geometry_.padded_length}, clear);
    for_pieces(group.start.plus(tiling_.lane().stride, group.rows), group.padding_rows,
               {0, geometry_.padded_length}, clear);
  }

  Upcoming upcoming(const Tile& tile) const {
    if (streams_) return {reinterpret_cast<uintptr_t>(this), 0, 0};
    const Lines lines = lines_at(tile.start);
    int64_t stride = lines.stride;
    // Fetches come at multiples of 16 positions, each of which begins a block if their size divides it.
    if (is_in_pieces_ && !tile.across && 16 % geometry_.along().size == 0)
      stride = geometry_.dimensions[geometry_.rank - 2].stride.*field_ / geometry_.along().size;
    return {reinterpret_cast<uintptr_t>(lines.data), lines.line_stride * element_bytes_,
            stride * element_bytes_};
  }

 private:
  static constexpr DType kRealType = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;

  bool can_sweep(const Tile& tile) const { return is_contiguous_ && !tile.needs_padding(); }

  template <class Stored>
  Matrix<Stored> memory_of(const Tile& tile) const {
    const Lines lines = lines_at(tile.start);
    return {reinterpret_cast<Stored*>(lines.data), lines.line_stride};
  }

  Lines lines_at(const SoftmaxOffsets& start) const {
    return {first_.data + start.*field_ * element_bytes_, first_.dtype, first_.line_stride, first_.stride};
  }

  Matrix<Real> skip(Matrix<Real> matrix, int64_t positions) const {
    return tiling_.across ? matrix.from(positions, 0) : matrix.from(0, positions);
  }

  // Visits the stretches of positions that have one stride: a blocked axis has one in each block.
  template <class Visit>
  void for_pieces(const SoftmaxOffsets& start, int64_t rows, Range positions, Visit visit) const {
    const int64_t block = geometry_.along().size;
    for (int64_t first = positions.begin; rows > 0 && first < positions.end;) {
      const int64_t end =
          is_in_pieces_ ? lesser(round_down(first, block) + block, positions.end) : positions.end;
      visit(lines_at(start.plus(geometry_.position(first))), tiling_.extent_of(rows, end - first),
            first - positions.begin);
      first = end;
    }
  }

  const SoftmaxTiling<Real>& tiling_;
  const SoftmaxGeometry& geometry_;
  Field field_;
  int64_t element_bytes_;
  Lines first_;  // Those that begin with the tensor's first element.
  bool is_in_pieces_;
  bool is_contiguous_;  // Along a tile's lines.
  bool streams_ = false;
};

}  // namespace seqkern::cpu::SEQKERN_ISA
