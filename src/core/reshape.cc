// Other views of a tensor's elements.
#include "core/checker.h"
#include "seqkern/tensor.h"

namespace seqkern {
namespace {

constexpr Checker kReshape{"reshape"};
constexpr Checker kPermute{"permute"};

int64_t element_count(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    kReshape.value(!__builtin_mul_overflow(count, size, &count), "shape ", shape,
                   " has more than 2^63 elements");
  }
  return count;
}

// Replaces each 0 and the -1.
Dims resolved(const Dims& wanted, const Dims& old_shape) {
  Dims shape = wanted;
  int inferred = -1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    kReshape.value(shape[axis] >= 0 || (shape[axis] == -1 && inferred < 0), "the new shape is ", wanted,
                   ", expected no negative size but a single -1");
    if (shape[axis] == 0) {
      kReshape.value(axis < old_shape.rank(), "the new shape ", wanted, " keeps the size of dimension ", axis,
                     ", expected a dimension of ", old_shape);
      shape[axis] = old_shape[axis];
    } else if (shape[axis] == -1) {
      inferred = axis;
      shape[axis] = 1;
    }
  }
  const int64_t count = element_count(old_shape);
  if (inferred >= 0) {
    const int64_t others = element_count(shape);
    kReshape.value(others > 0, "the new shape ", wanted, " for ", old_shape,
                   " has a -1 beside a size of 0, expected a size that can be inferred");
    shape[inferred] = count / others;
  }
  kReshape.value(element_count(shape) == count, "the new shape is ", wanted, ", expected one with the ",
                 count, " elements of ", old_shape);
  return shape;
}

}  // namespace

Layout Layout::reshape(const Dims& new_shape) const {
  Layout result = dense(dtype, resolved(new_shape, shape), device);
  if (empty()) return result;
  // From the innermost, each new axis is cut from a run of evenly spaced elements, which grows by old axes.
  int old_axis = rank() - 1;
  int64_t run = 1;
  int64_t stride = 1;
  for (int axis = result.rank() - 1; axis >= 0; --axis) {
    for (; run % result.size(axis) != 0; --old_axis) {
      if (size(old_axis) == 1) continue;
      if (run == 1) stride = strides[old_axis];
      kReshape.value(strides[old_axis] == run * stride, "shape ", shape, " with strides ", strides,
                     " has no view of shape ", result.shape,
                     ", expected evenly spaced elements in dimension ", axis, ": copy the tensor first");
      run *= size(old_axis);
    }
    result.strides[axis] = stride;
    stride *= result.size(axis);
    run /= result.size(axis);
  }
  return result;
}

Layout Layout::permute(const Dims& axes) const {
  kPermute.value(axes.rank() == rank(), "axes is ", axes, ", expected one for each dimension of ", shape);
  Layout result = *this;
  std::array<bool, kMaxRank> is_taken{};
  for (int place = 0; place < rank(); ++place) {
    kPermute.value(-rank() <= axes[place] && axes[place] < rank(), "axes is ", axes,
                   ", expected values from ", -rank(), " to ", rank() - 1);
    const int axis = static_cast<int>(axes[place] < 0 ? axes[place] + rank() : axes[place]);
    kPermute.value(!is_taken[axis], "axes is ", axes, ", expected no repeat of axis ", axis);
    is_taken[axis] = true;
    result.shape[place] = shape[axis];
    result.strides[place] = strides[axis];
  }
  return result;
}

}  // namespace seqkern
