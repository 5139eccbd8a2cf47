// Products of far more pieces than a plan could list. The Python suite has the values of those that can run.
#include <gtest/gtest.h>

#include "seqkern/matmul.h"
#include "support/contexts.h"

namespace seqkern::test {
namespace {

struct Sizes {
  int64_t items;
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

constexpr int64_t kHuge = (int64_t{1} << 40) + 77;
constexpr Sizes kSizes[] = {{1, 1, int64_t{1} << 56, 1},
                            {2, 3, (int64_t{1} << 54) - 1, 2},
                            {3, 70, kHuge, 70},
                            {kHuge, 3, 70'001, 5},
                            {3, kHuge, 70'001, 5},
                            {3, 5, 70'001, kHuge},
                            {99, 1 << 20, 1 << 25, 1 << 25}};
constexpr size_t kMostWorkspace = 128 << 20;

// x, y and the result. All items share y, and in a broadcast operand all elements are one.
std::array<Tensor, 3> tensors_of(const Sizes& sizes, DType operands, DType result, bool is_broadcast,
                                 Device device) {
  const auto tensor = [&](DType dtype, const Dims& shape, bool has_one_element) {
    Tensor made(nullptr, Layout::dense(dtype, shape, device));
    for (int axis = 0; has_one_element && axis < shape.rank(); ++axis) made.strides[axis] = 0;
    return made;
  };
  return {tensor(operands, {sizes.items, sizes.rows, sizes.depth}, is_broadcast),
          tensor(operands, {sizes.depth, sizes.columns}, is_broadcast),
          tensor(result, {sizes.items, sizes.rows, sizes.columns}, false)};
}

TEST(MatmulPieces, PlansDoNotGrowWithTheSizes) {
  for (const Context& context : all_contexts()) {
    for (const Sizes& sizes : kSizes) {
      for (const bool is_broadcast : {false, true}) {
        SCOPED_TRACE(testing::Message() << sizes.items << ' ' << sizes.rows << ' ' << sizes.depth);
        for (const DType dtype : {DType::kI8, DType::kU8, DType::kF16, DType::kF32}) {
          const auto [x, y, out] = tensors_of(sizes, dtype, DType::kF32, is_broadcast, context.device());
          const MatmulOptions options{.x_zero_point = dtype == DType::kU8 ? 3 : 0};
          EXPECT_LE(MatmulPlan(context, {x, y, out}, options).workspace_size(), kMostWorkspace);
          if (!is_floating(dtype) || is_broadcast) continue;
          EXPECT_LE(MatmulBackwardPlan(context, {out, x, y, x, y}).workspace_size(), kMostWorkspace);
        }
      }
    }
  }
}

}  // namespace
}  // namespace seqkern::test
