// The loops that the planner leaves. No data is involved.
#include "ops/matmul_planner.h"

#include <gtest/gtest.h>

#include <vector>

namespace seqkern::test {
namespace {

// Each loop as its size and its strides in x, y and out.
using Loop = std::array<int64_t, 4>;
using Loops = std::vector<Loop>;

Loop loop(const MatmulAxis& axis) { return {axis.size, axis.stride.x, axis.stride.y, axis.stride.out}; }

Loops loops(const MatmulAxes& list) {
  Loops all;
  for (int axis = 0; axis < list.rank; ++axis) all.push_back(loop(list.axes[axis]));
  return all;
}

Loops matrix_loops(const MatmulProblem& problem) {
  return {loop(problem.m), loop(problem.n), loop(problem.k)};
}

Tensor dense(const Dims& shape) { return {nullptr, DType::kF32, shape}; }

MatmulProblem planned(const std::optional<MatmulProblem>& problem) {
  return problem ? *problem : throw std::logic_error("nothing was planned");
}

MatmulProblem forward(const Tensor& x, const Tensor& y, const MatmulOptions& options = {}) {
  return planned(plan_matmul({x, y, dense(matmul_shape(x.shape, y.shape, options))}, options));
}

MatmulBackwardTensors backward(const Dims& x, const Dims& y) {
  return {dense(matmul_shape(x, y)), dense(x), dense(y), dense(x), dense(y)};
}

TEST(MatmulPlanner, MergesBatchDimensions) {
  const MatmulProblem problem = forward(dense({2, 1, 3, 4, 5}), dense({2, 1, 3, 5, 6}));
  EXPECT_EQ(matrix_loops(problem), (Loops{{4, 5, 0, 6}, {6, 0, 1, 1}, {5, 1, 6, 0}}));
  EXPECT_EQ(loops(problem.batches), (Loops{{6, 20, 30, 24}}));
}

TEST(MatmulPlanner, FoldsIntoRowsWhereYIsShared) {
  const MatmulProblem problem = forward(dense({2, 3, 4, 5}), dense({5, 6}));
  EXPECT_EQ(loop(problem.m), (Loop{24, 5, 0, 6}));
  EXPECT_EQ(problem.batches.rank, 0);
}

TEST(MatmulPlanner, FoldsADimensionThatLiesInsideTheRows) {
  const Tensor heads = dense({7, 3, 5}).permute({1, 0, 2});
  const MatmulProblem problem = planned(plan_matmul({heads, dense({5, 5}), heads}, {}));
  EXPECT_EQ(loop(problem.m), (Loop{21, 5, 0, 5}));
}

TEST(MatmulPlanner, FoldsIntoColumnsWhereXIsShared) {
  const MatmulProblem problem = forward(dense({5}), dense({3, 6, 5}), {.trans_y = true});
  EXPECT_EQ(matrix_loops(problem), (Loops{{1, 0, 0, 0}, {18, 0, 5, 1}, {5, 1, 1, 0}}));
}

TEST(MatmulPlanner, LeavesABroadcastThatCannotFoldAsAZeroStride) {
  const MatmulProblem problem = forward(dense({2, 1, 4, 5}), dense({3, 5, 6}));
  EXPECT_EQ(loops(problem.batches), (Loops{{2, 20, 0, 72}, {3, 0, 30, 24}}));
}

TEST(MatmulPlanner, TransposesAreStrides) {
  const MatmulProblem problem = forward(dense({5, 4}), dense({6, 5}), {.trans_x = true, .trans_y = true});
  EXPECT_EQ(matrix_loops(problem), (Loops{{4, 1, 0, 6}, {6, 0, 5, 1}, {5, 4, 1, 0}}));
  EXPECT_EQ(matrix_loops(problem.transposed()), (Loops{{6, 5, 0, 1}, {4, 0, 1, 6}, {5, 1, 4, 0}}));
}

TEST(MatmulPlanner, AGradientSumsOverItsBroadcast) {
  const MatmulProblem folded = planned(plan_dy(backward({7, 4, 5}, {5, 6}), {}));
  EXPECT_EQ(matrix_loops(folded), (Loops{{5, 1, 0, 6}, {6, 0, 1, 1}, {28, 5, 6, 0}}));
  EXPECT_EQ(folded.sums.rank, 0);

  const MatmulProblem dx = planned(plan_dx(backward({2, 1, 4, 5}, {3, 5, 6}), {}));
  EXPECT_EQ(loops(dx.batches), (Loops{{2, 72, 0, 20}}));
  EXPECT_EQ(loops(dx.sums), (Loops{{3, 24, 30, 0}}));
}

TEST(MatmulPlanner, NothingFoldsIntoAnAxisWithScales) {
  const MatmulProblem problem =
      planned(plan_matmul({dense({3, 4, 5}), dense({5}), dense({3, 4}), dense({4})}, {}));
  EXPECT_EQ(problem.scaled_axis, ScaledAxis::kM);
  EXPECT_EQ(problem.m.size, 4);

  MatmulBackwardTensors tensors = backward({4, 5}, {5, 6});
  tensors.scale = dense({6});
  EXPECT_EQ(planned(plan_dx(tensors, {})).scaled_axis, ScaledAxis::kK);
  EXPECT_EQ(planned(plan_dy(tensors, {})).scaled_axis, ScaledAxis::kN);
}

TEST(MatmulPlanner, AnEmptyBatchLeavesAnEmptySumInTheSharedGradient) {
  const MatmulBackwardTensors tensors = backward({0, 2, 3}, {1, 3, 4});
  EXPECT_FALSE(plan_dx(tensors, {}));
  EXPECT_EQ(planned(plan_dy(tensors, {})).k.size, 0);
}

}  // namespace
}  // namespace seqkern::test
