// What only a plan shows of the linear cross-entropy. The Python suite has its values.
#include "seqkern/linear_cross_entropy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "seqkern/error.h"
#include "support/array.h"
#include "support/contexts.h"
#include "support/workspace.h"

namespace seqkern::test {
namespace {

TEST(LinearCrossEntropy, WorkspaceIsBoundedButForOneCopyOfAWantedGradient) {
  constexpr size_t kBound = 256 << 20;
  constexpr int64_t kTokens = 1 << 26;
  for (const Context& context : all_contexts()) {
    const auto dense = [&](DType dtype, const Dims& shape) {
      return Tensor(nullptr, Layout::dense(dtype, shape, context.device()));
    };
    for (const auto& [classes, channels] :
         {std::pair(49'152, 576), {128'256, 2048}, {262'144, 16'384}, {9, 3}}) {
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        const Tensor x = dense(dtype, {kTokens, channels});
        const Tensor weight = dense(dtype, {classes, channels});
        LinearCrossEntropyTensors tensors{x, weight, dense(DType::kI64, {kTokens}), dense(DType::kF32, {})};
        tensors.dx = x;
        EXPECT_LE(LinearCrossEntropyPlan(context, tensors).workspace_size(), kBound);
        tensors.dweight = weight;
        const size_t copy = dtype == DType::kF32 ? 0 : sizeof(float) * classes * channels;
        EXPECT_LE(LinearCrossEntropyPlan(context, tensors).workspace_size(), kBound + copy);
        tensors.dweight = dense(DType::kF32, weight.shape);
        EXPECT_LE(LinearCrossEntropyPlan(context, tensors).workspace_size(), kBound + copy / 2);
      }
    }
  }
}

TEST(LinearCrossEntropy, OnePlanServesAnyNumberOfIgnoredTokens) {
  constexpr int64_t kTokens = 1300;
  Random random(0);
  Array x(DType::kBF16, {kTokens, 5}), weight(DType::kBF16, {11, 5}), labels(DType::kI32, {kTokens});
  Array loss(DType::kF32, {}), dx(DType::kF32, {kTokens, 5}), dweight(DType::kBF16, {11, 5});
  const LinearCrossEntropyTensors tensors{.x = x.fill_normal(random).tensor(),
                                          .weight = weight.fill_normal(random).tensor(),
                                          .labels = labels.tensor(),
                                          .loss = loss.tensor(),
                                          .dx = dx.tensor(),
                                          .dweight = dweight.tensor()};
  const Context context = Context::cpu();
  const LinearCrossEntropyPlan plan(context, tensors);
  for (const int64_t kept_in_ten : {10, 5, 1, 0}) {
    labels.fill([&] { return between(random, 1, 10) <= kept_in_ten ? between(random, 0, 10) : -100; });
    linear_cross_entropy(context, tensors);
    const std::array expected{loss, dx, dweight};
    for (Array* result : {&loss, &dx, &dweight}) result->fill([] { return NAN; });
    plan.run(tensors, DirtyWorkspace(plan).get());
    EXPECT_LT(relative_error(loss, expected[0]), 1e-6);
    EXPECT_LT(relative_error(dx, expected[1]), 1e-6);
    EXPECT_LT(relative_error(dweight, expected[2]), 0x1p-7);
  }

  labels.set({1299}, 11);
  loss.set({}, 7);
  EXPECT_THAT([&] { plan.run(tensors, DirtyWorkspace(plan).get()); },
              testing::ThrowsMessage<ValueError>(testing::HasSubstr("labels has 11 for token 1299")));
  EXPECT_EQ(loss[{}], 7);
}

}  // namespace
}  // namespace seqkern::test
