// What every operator must withstand from the program around it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/wait.h>

#include <algorithm>
#include <thread>

#include "c_api/call.h"
#include "c_api/damage.h"
#include "seqkern/context.h"
#include "support/tolerance.h"

namespace seqkern::test {
namespace {

using testing::HasSubstr;
using Bytes = std::vector<unsigned char>;

// A call with its memory, its plan and a workspace.
struct Ready {
  Choices choices;
  Call call;
  PlanHandle plan;
  GuardedMemory workspace;

  Ready(int operation, uint64_t seed, int64_t largest, const ContextHandle& context)
      : choices(seed),
        call(operation, choices, largest),
        plan(call.plan(context)),
        workspace(seqkern_plan_workspace_size(plan.get()), true) {
    EXPECT_EQ(call.status, SEQKERN_OK) << seqkern_last_error();
    call.allocate();
  }

  seqkern_status run() const {
    return call.run(plan.get(), workspace.bytes().data(), workspace.bytes().size());
  }

  Bytes contents(bool of_outputs) const {
    Bytes all;
    for (const Operand& operand : call.operands) {
      const std::span bytes = operand.memory->bytes();
      if (operand.is_output == of_outputs) all.insert(all.end(), bytes.begin(), bytes.end());
    }
    return all;
  }

  Bytes results_over(unsigned char dirt) const {
    std::ranges::fill(workspace.bytes(), dirt);
    for (const Operand& operand : call.operands) {
      if (operand.is_output) std::ranges::fill(operand.memory->bytes(), dirt);
    }
    EXPECT_EQ(run(), SEQKERN_OK) << seqkern_last_error();
    return contents(true);
  }

  void expect_refusal(seqkern_status status, const char* words) const {
    EXPECT_EQ(status, SEQKERN_VALUE_ERROR);
    EXPECT_THAT(seqkern_last_error(), HasSubstr(words));
    EXPECT_THAT(contents(true), testing::Each(0xff));
  }
};

class Hardening : public testing::TestWithParam<int> {};

TEST_P(Hardening, StaysInBoundsAndWritesAllOfItsOutputsWhateverTheyHeld) {
  const std::vector<CpuIsa> isas = supported_cpu_isas();
  for (int seed = 0; seed < 4 * case_count(); ++seed) {
    SCOPED_TRACE(seed);
    const Ready ready(GetParam(), seed, seed % 8 < 6 ? 40 : 140,
                      cpu_context(1, cpu_isa_name(isas[seed % isas.size()]).data()));
    const Bytes inputs = ready.contents(false);
    const Bytes over_nan = ready.results_over(0xff);
    const Bytes over_zero = ready.results_over(0);
    double gaps = 0;
    for (const Operand& operand : ready.call.operands) {
      const auto element = static_cast<double>(operand.element_size());
      if (operand.is_output) gaps += operand.extent() - operand.elements() * element;
    }
    int64_t untouched = 0;
    int64_t different = 0;
    for (size_t index = 0; index < over_nan.size(); ++index) {
      untouched += over_nan[index] == 0xff && over_zero[index] == 0;
      different += over_nan[index] != over_zero[index];
    }
    ASSERT_EQ(untouched, gaps);
    ASSERT_EQ(different, gaps);
    ASSERT_TRUE(ready.contents(false) == inputs);
  }
}

TEST_P(Hardening, RefusesNullAndOverlappingTensors) {
  const bool is_softmax = std::string_view(Call::name_of(GetParam())).starts_with("softmax");
  const auto may_be_in_place = [](const Operand& operand) {
    return operand.name != "mask" && operand.name != "operand";
  };
  const auto is_aligned = [](const Operand& operand) {
    return reinterpret_cast<uintptr_t>(operand.view.data) % operand.element_size() == 0;
  };
  for (int seed = 0; seed < 8; ++seed) {
    Ready ready(GetParam(), seed, 6, cpu_context(1));
    for (Operand& operand : ready.call.operands) {
      SCOPED_TRACE(operand.name);
      void* const own = std::exchange(operand.view.data, nullptr);
      ready.expect_refusal(ready.run(), "null address");
      for (const Operand& other : ready.call.operands) {
        if (!operand.is_output || &other == &operand) continue;
        operand.view.data = other.view.data;
        if (is_aligned(operand) && !(is_softmax && may_be_in_place(operand) && may_be_in_place(other)))
          ready.expect_refusal(ready.run(), "overlaps");
      }
      operand.view.data = own;
    }
    EXPECT_EQ(ready.run(), SEQKERN_OK) << seqkern_last_error();
  }
}

TEST_P(Hardening, RefusesABadWorkspace) {
  for (int seed = 0; seed < 8; ++seed) {
    const Ready ready(GetParam(), seed, 20, cpu_context(1));
    const seqkern_plan* plan = ready.plan.get();
    const auto [memory, size] = std::pair(ready.workspace.bytes().data(), ready.workspace.bytes().size());
    if (size == 0) {
      EXPECT_EQ(ready.call.run(plan, nullptr, 0), SEQKERN_OK);
      continue;
    }
    ready.expect_refusal(ready.call.run(plan, nullptr, size), "the workspace has 0 bytes");
    ready.expect_refusal(ready.call.run(plan, memory, size - 1), "expected at least");
    ready.expect_refusal(ready.call.run(plan, memory + 8, size), "expected a multiple of");
  }
}

TEST_P(Hardening, RefusesSizesWhoseProductOverflows) {
  for (const int64_t size : {int64_t{1} << 32, INT64_MAX}) {
    Choices choices(0);
    Call call(GetParam(), choices, 4);
    for (Operand& operand : call.operands) std::ranges::fill(operand.view.shape, size);
    EXPECT_FALSE(call.plan(cpu_context(1)));
    EXPECT_EQ(call.status, SEQKERN_VALUE_ERROR);
    EXPECT_THAT(seqkern_last_error(), HasSubstr("2^60"));
  }
}

TEST_P(Hardening, ServesManyThreadsWithOnePlan) {
  const ContextHandle context = cpu_context(2);
  const Ready first(GetParam(), 3, 120, context);
  const Bytes expected = first.results_over(0xff);
  std::vector<std::jthread> threads(6);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Ready own(GetParam(), 3, 120, context);
      own.plan = first.plan;
      for (int repeat = 0; repeat < 4; ++repeat) EXPECT_TRUE(own.results_over(0xff) == expected);
    });
  }
}

TEST_P(Hardening, RunsInAChildThatWasForkedAfterItsThreadsStarted) {
  for (int seed = 0; seed < 4; ++seed) {
    const Ready ready(GetParam(), seed, 200, cpu_context(2));
    const Bytes expected = ready.results_over(0xff);
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);  // A hang fails this test, and not the whole run.
      _exit(ready.results_over(0xff) == expected ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

TEST_P(Hardening, DoesNotGrowOverManyCalls) {
  const ContextHandle context = cpu_context(1);
  Ready ready(GetParam(), 0, 2, context);
  const auto allocated_after = [&](int calls) {
    for (int call = 0; call < calls; ++call) {
      ready.plan = ready.call.plan(context);
      if (ready.run() != SEQKERN_OK) ADD_FAILURE() << seqkern_last_error();
    }
    const auto heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  const size_t before = allocated_after(100);
  EXPECT_LE(allocated_after(1700 * case_count()), before + 4096);
}

INSTANTIATE_TEST_SUITE_P(Operators, Hardening, testing::Range(0, Call::kOperators),
                         [](const auto& operation) { return Call::name_of(operation.param); });

TEST(DamagedCalls, AreServedOrRefused) {
  std::array<int, SEQKERN_INTERNAL_ERROR + 1> counts{};
  const int calls = 200 * case_count();
  for (int seed = 0; seed < calls; ++seed) {
    Choices choices(seed);
    const seqkern_status status = try_damaged_call(choices);
    ASSERT_NE(status, SEQKERN_INTERNAL_ERROR) << "seed " << seed << ": " << seqkern_last_error();
    ++counts[status];
  }
  EXPECT_GT(counts[SEQKERN_OK], calls / 10);
  EXPECT_GT(counts[SEQKERN_VALUE_ERROR], calls / 10);
  EXPECT_GT(counts[SEQKERN_TYPE_ERROR], 0);
}

}  // namespace
}  // namespace seqkern::test
