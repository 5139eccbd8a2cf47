#include "seqkern/tensor.h"

#include <algorithm>
#include <numeric>
#include <ostream>

#include "core/checker.h"

namespace seqkern {
namespace {

using AxisOrder = std::array<int, kMaxRank>;

AxisOrder row_major_order() {
  AxisOrder order{};
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Dims dense_strides(const Dims& shape, const AxisOrder& outermost_first) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int place = shape.rank() - 1; place >= 0; --place) {
    const int axis = outermost_first[place];
    strides[axis] = stride;
    Checker{"Layout"}.value(!__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride),
                            "shape ", shape, " has more than 2^63 elements");
  }
  return strides;
}

}  // namespace

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  Checker{"Dims"}.value(values.size() <= kMaxRank, "rank is ", values.size(), ", expected at most ",
                        kMaxRank);
  std::copy(values.begin(), values.end(), values_.begin());
}

Layout Layout::dense(DType dtype, const Dims& shape, Device device) {
  return {dtype, shape, dense_strides(shape, row_major_order()), device};
}

Layout Layout::dense_like(const Dims& new_shape) const {
  Checker{"Layout"}.value(new_shape.rank() == rank(), "shape ", new_shape, " has another rank than ", shape);
  // Single and broadcast dimensions say nothing about the order, and keep their places.
  AxisOrder order = row_major_order();
  const auto is_ordered = [&](int axis) { return size(axis) > 1 && strides[axis] != 0; };
  for (int pass = 1; pass < rank(); ++pass) {
    int previous = -1;
    for (int place = 0; place < rank(); ++place) {
      if (!is_ordered(order[place])) continue;
      if (previous >= 0 && std::abs(strides[order[previous]]) < std::abs(strides[order[place]])) {
        std::swap(order[previous], order[place]);
      }
      previous = place;
    }
  }
  return {dtype, new_shape, dense_strides(new_shape, order), device};
}

bool Layout::empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << traits_of(dtype).name; }

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.type == DeviceType::kCpu) return stream << "cpu";
  return stream << (device.type == DeviceType::kCuda ? "cuda:" : "opencl:") << device.index;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (int axis = 0; axis < dims.rank(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ')';
}

}  // namespace seqkern
