// The attention kernels of every instruction set that the machine has. The Python suite goes further, but
// cannot run under an emulator.
#include <gtest/gtest.h>

#include <thread>

#include "support/attention_case.h"
#include "support/tolerance.h"

namespace seqkern::test {
namespace {

class CpuAttention : public testing::TestWithParam<Tolerance> {
 protected:
  static AttentionCase draw(int number) {
    return AttentionCase::draw(GetParam().dtype, GetParam().seed(number));
  }
};

TEST_P(CpuAttention, MatchesTheReferenceOnEveryInstructionSet) {
  for (int number = 0; number < case_count(); ++number) {
    AttentionCase drawn = draw(number);
    const AttentionResults expected = drawn.reference();
    for (const CpuIsa isa : supported_cpu_isas()) {
      SCOPED_TRACE(testing::Message() << cpu_isa_name(isa) << " case " << number << ": " << drawn.describe());
      const AttentionResults found = drawn.run(Context::cpu({.max_isa = isa}));
      GetParam().expect_results(found, expected);
      GetParam().expect_gradients(found, expected);
    }
  }
}

void on_new_threads(int count, void (*body)(void*, int), void* closure) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) threads[index] = std::jthread(body, closure, index);
}

void backwards_on_this_thread(int count, void (*body)(void*, int), void* closure) {
  while (count-- > 0) body(closure, count);
}

TEST_P(CpuAttention, GivesTheSameBitsOnAnyThreads) {
  for (int number = 0; number < case_count() / 2; ++number) {
    AttentionCase drawn = draw(number);
    for (const CpuIsa isa : supported_cpu_isas()) {
      SCOPED_TRACE(testing::Message() << cpu_isa_name(isa) << " case " << number << ": " << drawn.describe());
      const AttentionResults alone = drawn.run(Context::cpu({1, isa}));
      EXPECT_TRUE(drawn.run(Context::cpu({3, isa})).has_same_bytes_as(alone));
      EXPECT_TRUE(drawn.run(Context::cpu({7, isa, on_new_threads})).has_same_bytes_as(alone));
      EXPECT_TRUE(drawn.run(Context::cpu({5, isa, backwards_on_this_thread})).has_same_bytes_as(alone));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, CpuAttention, testing::ValuesIn(kTolerances),
                         testing::PrintToStringParamName());

TEST(AttentionWorkspace, IsSmallOnSixteenThreads) {
  const auto expect_small = [](const Dims& shape, CpuIsa isa) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const Tensor heads(nullptr, dtype, shape);
      const AttentionPlan plan(Context::cpu({16, isa}), {heads, heads, heads, heads}, {});
      EXPECT_LT(plan.workspace_size(), 32 << 20) << cpu_isa_name(isa) << ' ' << shape;
    }
  };
  for (const CpuIsa isa : supported_cpu_isas()) expect_small({4, 16, 32768, 128}, isa);
  expect_small({1, 16, 64, 1024}, CpuIsa::kAvx512Bf16);
}

}  // namespace
}  // namespace seqkern::test
