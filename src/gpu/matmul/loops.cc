#include "gpu/matmul/loops.h"

#include <bit>
#include <cstdlib>

#include "core/integers.h"
#include "gpu/reject_f64.h"

namespace seqkern::gpu::matmul {
namespace {

Loop loop_of(const MatmulAxis& axis, int64_t scale_stride = 0) {
  return {LoopSize(greater(axis.size, 1)), {axis.stride.x, axis.stride.y, axis.stride.out, scale_stride}};
}

}  // namespace

LoopSize::LoopSize(int64_t size) : value(size), shift(std::bit_width(static_cast<uint64_t>(size - 1))) {
  multiplier = static_cast<uint64_t>((((__uint128_t{1} << shift) - size) << 64) / size + 1);
}

MatmulLoops::MatmulLoops(const MatmulProblem& problem, SharedAxes shared) {
  const auto nest_of = [&](const MatmulAxis& axis) -> LoopNest& {
    if (shared == SharedAxes::kBatched || (axis.stride.x != 0 && axis.stride.y != 0)) return batches;
    return axis.stride.y == 0 ? rows : columns;
  };
  int64_t used = 0;
  const auto fill = [&](LoopNest& nest, const MatmulAxis& inner, int64_t scale_stride) {
    nest = {loop_of(inner, scale_stride), inner.size, used, used};
    const MatmulAxes& around = &nest == &depth ? problem.sums : problem.batches;
    for (int index = around.rank - 1; index >= 0; --index) {
      const MatmulAxis& axis = around.axes[index];
      if (&nest != &depth && &nest != &nest_of(axis)) continue;
      (&nest == &batches && nest.count == 1 ? nest.inner : outer[used++]) = loop_of(axis);
      nest.count *= axis.size;
    }
    nest.last = used;
  };
  const auto scale_stride = [&](ScaledAxis axis) {
    return problem.scales && problem.scaled_axis == axis ? problem.scales.stride : 0;
  };
  fill(batches, {}, 0);
  fill(rows, problem.m, scale_stride(ScaledAxis::kM));
  fill(columns, problem.n, scale_stride(ScaledAxis::kN));
  fill(depth, problem.k, scale_stride(ScaledAxis::kK));
}

MatmulLoops MatmulLoops::with_dense_out() const {
  MatmulLoops dense = *this;
  int64_t stride = 1;
  const auto lay_out = [&stride](Loop& loop) {
    loop.stride.out = stride;
    stride *= loop.size.value;
  };
  for (LoopNest* nest : {&dense.columns, &dense.rows, &dense.batches}) {
    lay_out(nest->inner);
    for (int64_t index = nest->first; index < nest->last; ++index) lay_out(dense.outer[index]);
  }
  return dense;
}

bool MatmulLoops::has_vectors(int64_t LoopOffsets::*operand, const LoopNest& along, int64_t width) const {
  if (along.inner.stride.*operand != 1) return false;
  if (along.first != along.last && along.inner.size.value % width != 0) return false;
  for (const LoopNest* nest : {&batches, &rows, &columns, &depth}) {
    if (nest != &along && nest->inner.stride.*operand % width != 0) return false;
  }
  for (const Loop& loop : outer) {
    if (loop.stride.*operand % width != 0) return false;
  }
  return true;
}

void reject_f64(const char* backend_name, const MatmulProblem& problem) {
  gpu::reject_f64("matmul", backend_name, problem.x_dtype, "float32, float16, bfloat16, int8 or uint8");
}

MatmulProblem with_rows_in_order(const MatmulProblem& problem) {
  const bool by_columns =
      problem.m.size > 1 && std::abs(problem.m.stride.out) < std::abs(problem.n.stride.out);
  return by_columns || problem.n.size == 1 ? problem.transposed() : problem;
}

bool runs_along_depth(const MatmulAxis& other, const MatmulAxis& k, int64_t MatmulOffsets::*operand) {
  const int64_t across = std::abs(other.stride.*operand);
  const int64_t along = std::abs(k.stride.*operand);
  return across == 0 || (along != 0 && along <= across);
}

DepthSplit::DepthSplit(const MatmulLoops& loops, int64_t steps, int64_t wanted, int64_t least_steps) {
  const int64_t most = lesser(steps / least_steps, kMostBytes / 4 / loops.results());
  steps_per_part = greater(ceil_div(steps, greater(lesser(wanted, most), 1)), 1);
  parts = greater(ceil_div(steps, steps_per_part), 1);
}

}  // namespace seqkern::gpu::matmul
