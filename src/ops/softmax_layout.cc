#include "ops/softmax_layout.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace seqkern {
namespace {

int from_start(int64_t axis, int rank) { return static_cast<int>(axis < 0 ? axis + rank : axis); }

// A dimension of the arrays, as a part of a logical axis.
struct Part {
  SoftmaxDimension dimension;
  int axis;
  int64_t step;  // How far along that axis one index goes.
};

class Parts {
 public:
  void add(const Part& part) { parts_[count_++] = part; }
  Part* begin() { return parts_.data(); }
  Part* end() { return parts_.data() + count_; }

  // Makes one dimension of neighbours for which joins(outer, inner) holds, and one of nothing.
  template <class Joins>
  void merge(Joins joins) {
    int kept = 0;
    for (const Part& part : *this) {
      const int64_t outer_size =
          kept > 0 && joins(parts_[kept - 1], part) ? parts_[--kept].dimension.size : 1;
      parts_[kept] = part;
      parts_[kept++].dimension.size *= outer_size;
    }
    count_ = kept;
    if (count_ == 0) add({});
  }

 private:
  std::array<Part, kMaxRank> parts_;
  int count_ = 0;
};

// An operand's stride along an axis of a shape of `rank` that it broadcasts to.
int64_t broadcast_stride(const Layout& operand, int axis, int rank) {
  const int own = axis - (rank - operand.rank());
  return own < 0 || own >= operand.rank() || operand.size(own) == 1 ? 0 : operand.strides[own];
}

bool continues(const SoftmaxDimension& outer, const SoftmaxDimension& inner) {
  return outer.stride == SoftmaxOffsets{}.plus(inner.stride, inner.size) && outer.limit == inner.limit &&
         outer.logical_step == inner.logical_step * inner.size;
}

SoftmaxShape classify(const SoftmaxGeometry& geometry, const SoftmaxLayouts& layouts) {
  const auto has_stride = [&](const SoftmaxDimension& dimension, int64_t stride) {
    const SoftmaxOffsets& found = dimension.stride;
    return found.source == stride && found.result == stride &&
           (!layouts.gradient || found.gradient == stride) && (!layouts.mask || found.mask == stride);
  };
  const SoftmaxDimension& along = geometry.along();
  const int axis_rank = geometry.rank - geometry.row_rank;
  if (axis_rank == 1 && (along.size == 1 || has_stride(along, 1))) return SoftmaxShape::kRows;
  if (axis_rank == 1 && has_stride(geometry.inner(), 1)) return SoftmaxShape::kColumns;
  if (axis_rank == 2 && has_stride(along, 1) && has_stride(geometry.inner(), along.size))
    return SoftmaxShape::kBlocks;
  return SoftmaxShape::kStrided;
}

// Sorts the arrays' dimensions into those of the rows and those of the axis, and notes the padded axes.
void split(const SoftmaxLayouts& layouts, const SoftmaxOptions& options, SoftmaxGeometry& geometry,
           Parts& row_parts, Parts& axis_parts) {
  const Layout& array = *layouts.result;
  const Dims& shape = logical_shape(array, options);
  const int rank = shape.rank();
  const auto axis_of = [&](int d) {
    return d < rank ? d : from_start(options.blocked->blocks[d - rank].axis, rank);
  };

  std::array<int64_t, kMaxRank> steps{};
  std::array<int64_t, kMaxRank> padded_sizes{};
  padded_sizes.fill(1);
  for (int d = array.rank() - 1; d >= 0; --d) {
    steps[d] = padded_sizes[axis_of(d)];
    padded_sizes[axis_of(d)] *= array.size(d);
  }

  const int softmax_axis = from_start(options.axis, rank);
  std::array<int, kMaxRank> limits{};
  for (int axis = 0; axis < rank; ++axis) {
    const bool is_limited = axis != softmax_axis && padded_sizes[axis] > shape[axis];
    limits[axis] = is_limited ? geometry.limit_count : -1;
    if (is_limited) geometry.limits[geometry.limit_count++] = shape[axis];
  }

  const Dims index_strides = layouts.needs_index ? Layout::dense(DType::kU8, shape).strides : Dims{};
  for (int d = 0; d < array.rank(); ++d) {
    if (array.size(d) == 1) continue;
    const int axis = axis_of(d);
    const auto stride = [d](const Layout* layout) { return layout ? layout->strides[d] : 0; };
    const SoftmaxDimension dimension{
        .size = array.size(d),
        .stride = {stride(layouts.source), stride(layouts.gradient), stride(layouts.result),
                   stride(layouts.mask), index_strides[axis] * steps[d]},
        .limit = limits[axis],
        .logical_step = limits[axis] < 0 ? 0 : steps[d]};
    (axis == softmax_axis ? axis_parts : row_parts).add({dimension, axis, steps[d]});
  }
}

}  // namespace

void check_softmax_layout(const Checker& check, const char* name, const Layout& array,
                          const SoftmaxOptions& options) {
  const Dims& shape = logical_shape(array, options);
  const int rank = shape.rank();
  // As in PyTorch, a tensor of rank 0 is a row of one element.
  const int axes = std::max(rank, 1);
  check.value(options.axis >= -axes && options.axis < axes, "axis is ", options.axis, ", expected ", -axes,
              " to ", axes - 1, " for shape ", shape);
  if (!options.blocked) return;

  const std::vector<Blocked::Block>& blocks = options.blocked->blocks;
  check.value(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }), "blocked has shape ", shape,
              ", expected no negative size");
  check.value(rank + blocks.size() <= kMaxRank, "blocked has rank ", rank, " and ", blocks.size(),
              " blocks, expected at most ", kMaxRank, " dimensions in all");
  std::array<int64_t, kMaxRank> sizes{};
  std::ranges::copy(shape, sizes.begin());
  int next = rank;
  for (const auto [axis, size] : blocks) {
    check.value(axis >= -rank && axis < rank, "blocked has a block on axis ", axis,
                ", expected an axis of shape ", shape);
    check.value(size > 0, "blocked has a block of size ", size, ", expected 1 or more");
    int64_t& outer = sizes[from_start(axis, rank)];
    outer = outer / size + (outer % size == 0 ? 0 : 1);
    sizes[next++] = size;
  }
  const auto expected = Dims(std::span<const int64_t>(sizes.data(), next));
  check.value(array.shape == expected, name, " has shape ", array.shape, ", expected ", expected,
              " for the blocked shape ", shape);
}

SoftmaxGeometry softmax_geometry(const SoftmaxLayouts& layouts, const SoftmaxOptions& options,
                                 std::span<const SoftmaxOperand> operands) {
  SoftmaxGeometry geometry;
  if (layouts.result->empty()) return geometry;
  const Dims& shape = logical_shape(*layouts.result, options);
  const int rank = shape.rank();
  const int axis = from_start(options.axis, rank);
  const auto operand_stride = [rank](const SoftmaxOperand& operand, const Part& part) {
    return broadcast_stride(*operand.layout, part.axis, rank) * part.step;
  };

  Parts row_parts;
  Parts axis_parts;
  split(layouts, options, geometry, row_parts, axis_parts);
  // The result does not overlap itself, so no two strides are equal. An insertion sort allocates nothing.
  const auto is_outer = [](const Part& a, const Part& b) {
    return std::abs(a.dimension.stride.result) > std::abs(b.dimension.stride.result);
  };
  for (Part& part : row_parts) {
    std::rotate(std::upper_bound(row_parts.begin(), &part, part, is_outer), &part, &part + 1);
  }
  row_parts.merge([&](const Part& outer, const Part& inner) {
    return continues(outer.dimension, inner.dimension) &&
           std::ranges::all_of(operands, [&](const SoftmaxOperand& operand) {
             return operand_stride(operand, outer) == operand_stride(operand, inner) * inner.dimension.size;
           });
  });
  axis_parts.merge(
      [](const Part& outer, const Part& inner) { return continues(outer.dimension, inner.dimension); });

  geometry.rows = 1;
  for (const Part& part : row_parts) {
    for (const SoftmaxOperand& operand : operands) {
      operand.post_op->row_strides[geometry.rank] = operand_stride(operand, part);
    }
    geometry.dimensions[geometry.rank++] = part.dimension;
    geometry.rows *= part.dimension.size;
  }
  geometry.row_rank = geometry.rank;
  geometry.padded_length = 1;
  for (const Part& part : axis_parts) {
    geometry.dimensions[geometry.rank++] = part.dimension;
    geometry.padded_length *= part.dimension.size;
  }
  for (const SoftmaxOperand& operand : operands) {
    operand.post_op->axis_stride = broadcast_stride(*operand.layout, axis, rank);
  }
  geometry.length = rank == 0 ? 1 : shape[axis];
  geometry.shape = classify(geometry, layouts);
  return geometry;
}

}  // namespace seqkern
