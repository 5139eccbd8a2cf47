#include "ops/matmul_planner.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "ops/reduction.h"

namespace seqkern {
namespace {

struct Extent {
  int64_t size = 1;
  int64_t stride = 0;
};

// A tensor as a batch of matrices. The dimensions that it lacks have size 1.
struct Matrices {
  const void* data;
  DType dtype;
  Extent rows = {};
  Extent columns = {};
  Extent batches[MatmulAxes::kMost] = {};  // Innermost first.

  Matrices(const ConstTensor& tensor, bool has_rows, bool has_columns)
      : data(with_address(tensor).data), dtype(tensor.dtype) {
    int axis = tensor.rank();
    const auto next = [&] {
      --axis;
      return Extent{tensor.size(axis), tensor.size(axis) == 1 ? 0 : tensor.strides[axis]};
    };
    if (has_columns) columns = next();
    if (has_rows) rows = next();
    const int count = axis;
    for (int place = 0; place < count; ++place) batches[place] = next();
  }

  Matrices transposed(bool swap = true) const {
    Matrices other = *this;
    if (swap) std::swap(other.rows, other.columns);
    return other;
  }
};

Matrices as_x(const ConstTensor& x, const MatmulOptions& options) {
  return Matrices(x, x.rank() > 1, true).transposed(options.trans_x && x.rank() > 1);
}

Matrices as_y(const ConstTensor& y, const MatmulOptions& options) {
  return Matrices(y, true, y.rank() > 1).transposed(options.trans_y && y.rank() > 1);
}

// Whether `outer` goes on where `inner` ends, in every tensor.
bool continues(const MatmulAxis& outer, const MatmulAxis& inner) {
  return outer.stride.x == inner.size * inner.stride.x && outer.stride.y == inner.size * inner.stride.y &&
         outer.stride.out == inner.size * inner.stride.out;
}

// Makes `other` part of `axis`, if the two form one loop. Either may be the outer one.
bool absorb(MatmulAxis& axis, const MatmulAxis& other) {
  if (axis.size == 1 || continues(axis, other)) {
    axis.stride = other.stride;
  } else if (!continues(other, axis)) {
    return false;
  }
  axis.size *= other.size;
  return true;
}

void remove(MatmulAxes& list, int place) {
  std::copy(list.axes + place + 1, list.axes + list.rank, list.axes + place);
  list.axes[--list.rank] = {};
}

void append(MatmulAxes& list, MatmulAxis axis) {
  for (int place = 0; place < list.rank;) {
    if (absorb(axis, list.axes[place])) {
      remove(list, place);
      place = 0;
    } else {
      ++place;
    }
  }
  list.axes[list.rank++] = axis;
}

template <class Key>
void sort_falling(MatmulAxes& list, Key key) {
  const auto precedes = [&](const MatmulAxis& a, const MatmulAxis& b) { return key(a) > key(b); };
  for (MatmulAxis* next = list.axes; next < list.axes + list.rank; ++next) {
    std::rotate(std::upper_bound(list.axes, next, *next, precedes), next, next + 1);
  }
}

// Moves into `axis` the loops of the list that `fits` accepts and that form one loop with it. An axis of size
// 1 could take any, and takes the longest.
template <class Fits>
void fold(MatmulAxes& list, MatmulAxis& axis, Fits fits) {
  sort_falling(list, [](const MatmulAxis& loop) { return loop.size; });
  for (int place = 0; place < list.rank;) {
    if (fits(list.axes[place]) && absorb(axis, list.axes[place])) {
      remove(list, place);
      place = 0;
    } else {
      ++place;
    }
  }
}

void fold_batches(MatmulProblem& problem) {
  // A vector would have to repeat along a longer axis.
  const auto is_free = [&](ScaledAxis axis) {
    if (axis == ScaledAxis::kN && problem.zero_points.of_columns.stride != 0) return false;
    return (problem.scales.stride == 0 && problem.bias.stride == 0) || problem.scaled_axis != axis;
  };
  if (is_free(ScaledAxis::kM))
    fold(problem.batches, problem.m, [](const MatmulAxis& batch) { return batch.stride.y == 0; });
  if (is_free(ScaledAxis::kN))
    fold(problem.batches, problem.n, [](const MatmulAxis& batch) { return batch.stride.x == 0; });
  if (is_free(ScaledAxis::kK)) fold(problem.sums, problem.k, [](const MatmulAxis&) { return true; });
  sort_falling(problem.batches, [](const MatmulAxis& batch) { return std::abs(batch.stride.out); });
  sort_falling(problem.sums,
               [](const MatmulAxis& sum) { return std::abs(sum.stride.x) + std::abs(sum.stride.y); });
}

VectorView view_values(const std::optional<ConstTensor>& values) {
  if (!values) return {};
  const bool is_single = values->rank() == 0 || values->size(0) == 1;
  return vector_view(*values, is_single ? 0 : values->strides[0]);
}

// out = x y, summed over the batch dimensions in which out has size 1.
MatmulProblem product(const Matrices& x, const Matrices& y, const Matrices& out, double scale,
                      const std::optional<ConstTensor>& scales, ScaledAxis scaled_axis,
                      const VectorView& bias = {}, const ZeroPoints& zero_points = {}) {
  MatmulProblem problem{.x = x.data,
                        .y = y.data,
                        .out = const_cast<void*>(out.data),
                        .x_dtype = x.dtype,
                        .y_dtype = y.dtype,
                        .out_dtype = out.dtype,
                        .m = {out.rows.size, {x.rows.stride, 0, out.rows.stride}},
                        .n = {out.columns.size, {0, y.columns.stride, out.columns.stride}},
                        .k = {x.columns.size, {x.columns.stride, y.rows.stride, 0}},
                        .batches = {},
                        .sums = {},
                        .scale = scale,
                        .scales = view_values(scales),
                        .scaled_axis = scaled_axis,
                        .bias = bias,
                        .zero_points = zero_points};
  if (problem.scales.stride == 0 && bias.stride == 0) problem.scaled_axis = ScaledAxis::kN;
  for (int place = 0; place < MatmulAxes::kMost; ++place) {
    const Extent& left = x.batches[place];
    const Extent& right = y.batches[place];
    const MatmulAxis axis{left.size == 1 ? right.size : left.size,
                          {left.stride, right.stride, out.batches[place].stride}};
    if (axis.size == 0) problem.k = {0};
    if (axis.size > 1) append(out.batches[place].size == 1 ? problem.sums : problem.batches, axis);
  }
  if (problem.k.size == 0) {
    problem.sums = {};
    problem.scales = {};
    problem.zero_points = {.out = zero_points.out};
    problem.x_dtype = problem.y_dtype = is_floating(x.dtype) ? out.dtype : DType::kI8;
  }
  fold_batches(problem);
  return problem;
}

}  // namespace

MatmulProblem with_fewest_loops(MatmulProblem problem) {
  for (MatmulAxis* axis : {&problem.m, &problem.n, &problem.k}) {
    if (axis->size == 1) *axis = {};
  }
  for (MatmulAxes* list : {&problem.batches, &problem.sums}) {
    const MatmulAxes given = std::exchange(*list, {});
    for (const MatmulAxis& axis : given.axes) {
      if (axis.size > 1) append(*list, axis);
    }
  }
  fold_batches(problem);
  return problem;
}

// The scales and the bias follow the result's last dimension, which is its rows where y is a vector.
std::optional<MatmulProblem> plan_matmul(const MatmulTensors& tensors, const MatmulOptions& options) {
  if (tensors.out.empty()) return std::nullopt;
  const bool has_columns = tensors.y.rank() > 1;
  const ZeroPoints zero_points{
      static_cast<int32_t>(options.x_zero_point), static_cast<int32_t>(options.y_zero_point),
      static_cast<int32_t>(options.out_zero_point), view_values(tensors.y_zero_point)};
  return product(as_x(tensors.x, options), as_y(tensors.y, options),
                 Matrices(tensors.out, tensors.x.rank() > 1, has_columns), options.scale, tensors.scale,
                 has_columns ? ScaledAxis::kN : ScaledAxis::kM, view_values(tensors.bias), zero_points);
}

// dx = dout y^T
std::optional<MatmulProblem> plan_dx(const MatmulBackwardTensors& tensors, const MatmulOptions& options) {
  if (!tensors.dx || tensors.dx->empty()) return std::nullopt;
  const bool has_columns = tensors.y.rank() > 1;
  return product(Matrices(tensors.dout, tensors.x.rank() > 1, has_columns),
                 as_y(tensors.y, options).transposed(), as_x(*tensors.dx, options), options.scale,
                 tensors.scale, has_columns ? ScaledAxis::kK : ScaledAxis::kM);
}

// dy = x^T dout
std::optional<MatmulProblem> plan_dy(const MatmulBackwardTensors& tensors, const MatmulOptions& options) {
  if (!tensors.dy || tensors.dy->empty()) return std::nullopt;
  const bool has_columns = tensors.y.rank() > 1;
  return product(as_x(tensors.x, options).transposed(),
                 Matrices(tensors.dout, tensors.x.rank() > 1, has_columns), as_y(*tensors.dy, options),
                 options.scale, tensors.scale, has_columns ? ScaledAxis::kN : ScaledAxis::kK);
}

// dbias = ones dout
std::optional<MatmulProblem> plan_dbias(const MatmulBackwardTensors& tensors) {
  if (!tensors.dbias || tensors.dbias->empty()) return std::nullopt;
  const Matrices dout(tensors.dout, tensors.dout.rank() > 1, tensors.dout.rank() > 0);
  Matrices ones(ConstTensor(nullptr, dout.dtype, Dims{}), false, false);
  ones.columns.size = dout.rows.size;
  return product(ones, dout, Matrices(*tensors.dbias, false, true), 1, std::nullopt, ScaledAxis::kN);
}

}  // namespace seqkern
