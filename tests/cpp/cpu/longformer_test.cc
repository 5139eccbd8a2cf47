// Longformer on every instruction set that the machine has.
#include <gtest/gtest.h>

#include "support/longformer_case.h"
#include "support/tolerance.h"
#include "support/workspace.h"

namespace seqkern::test {
namespace {

struct HostArrays {
  static Tensor put(Array& array) { return array.tensor(); }
  static void download() {}

  static void run(const auto& plan, const auto& tensors) { plan.run(tensors, DirtyWorkspace(plan).get()); }
};

class CpuLongformer : public testing::TestWithParam<Tolerance> {};

TEST_P(CpuLongformer, MatchesTheReferenceWithTheSameBitsOnAnyThreads) {
  for (int number = 0; number < case_count() / 4; ++number) {
    LongformerCase drawn(GetParam().dtype, GetParam().seed(number));
    const auto [expected, expected_twins] = drawn.reference();
    for (const CpuIsa isa : supported_cpu_isas()) {
      SCOPED_TRACE(testing::Message()
                   << cpu_isa_name(isa) << " case " << number << ' ' << expected.out.layout().shape);
      const auto [found, found_twins] = drawn.run(Context::cpu({1, isa}), HostArrays{});
      GetParam().expect_results(found, expected);
      GetParam().expect_gradients(found, expected);
      if (drawn.has_twins()) GetParam().expect_gradients(found_twins, expected_twins);
      const auto [threaded, threaded_twins] = drawn.run(Context::cpu({5, isa}), HostArrays{});
      EXPECT_TRUE(threaded.has_same_bytes_as(found) && threaded_twins.has_same_bytes_as(found_twins));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, CpuLongformer, testing::ValuesIn(kTolerances),
                         testing::PrintToStringParamName());

TEST(LongformerWorkspace, IsSmallForALargeBatch) {
  const Tensor heads(nullptr, DType::kF16, {64, 12, 4096, 64});
  const Tensor flags(nullptr, DType::kBool, {64, 4096});
  const LongformerPlan plan(Context::cpu({.threads = 16}), {heads, heads, heads, heads, {}, flags, flags},
                            {.window = 256});
  EXPECT_GT(plan.workspace_size(), 64 * 4096);
  EXPECT_LT(plan.workspace_size(), 32 << 20);
}

}  // namespace
}  // namespace seqkern::test
