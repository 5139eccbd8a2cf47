// The softmax kernels of every instruction set that the machine has, through plans with dirty workspaces. The
// Python suite goes further, but cannot run under an emulator.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/philox.h"
#include "seqkern/seqkern.h"
#include "support/array.h"
#include "support/tolerance.h"
#include "support/workspace.h"

namespace seqkern::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Along axis 1 of three. Each element becomes value(index, the sum of term over its row).
template <class Term, class Value>
Array by_rows(const Dims& shape, Term term, Value value) {
  Array sums(DType::kF64, {shape[0], 1, shape[2]});
  Array values(DType::kF64, shape);
  sums.fill([] { return 0; });
  values.for_each([&](const Index& index) { sums.set(index, sums[index] + term(index)); });
  values.for_each([&](const Index& index) { values.set(index, value(index, sums[index])); });
  return values;
}

template <class AnyPlan, class Tensors>
void run(CpuIsa isa, const Tensors& tensors, const SoftmaxOptions& options) {
  const AnyPlan plan(Context::cpu({.max_isa = isa}), tensors, options);
  plan.run(tensors, DirtyWorkspace(plan).get());
}

class CpuSoftmax : public testing::TestWithParam<Tolerance> {};

TEST_P(CpuSoftmax, MatchesTheReferenceOnEveryInstructionSet) {
  const DType dtype = GetParam().dtype;
  for (int number = 0; number < case_count(); ++number) {
    Random random(GetParam().seed(number));
    const int64_t inner = one_in(random, 2) ? 1 : between(random, 2, 40);
    const Dims shape{between(random, 1, 9), number == 0 ? 5000 : between(random, 2, 150),
                     number == 0 ? 1 : inner};
    Array x = Array(dtype, shape, random).fill_normal(random);
    Array dy = Array(dtype, shape).fill_normal(random);
    Array bias = Array(DType::kF32, {1, shape[1], 1}).fill_normal(random);
    SoftmaxOptions options{.axis = 1, .log = one_in(random, 2), .logit_scale = 0.75};
    options.dropout = Dropout{one_in(random, 2) ? 0.25F : 0, random(), random()};
    const DropoutRule rule(*options.dropout);
    const auto kept = [&](const Index& at) {
      return rule.keeps((at[0] * shape[1] + at[1]) * shape[2] + at[2]) ? rule.kept_scale() : 0;
    };

    const auto power = [&](const Index& at) { return std::exp(0.75 * x[at]); };
    Array y = by_rows(shape, power, [&](const Index& at, double sum) {
      return options.log ? std::log(power(at) / sum) : power(at) / sum;
    });
    const Array expected_out = by_rows(shape, power, [&](const Index& at, double /*sum*/) {
      return std::log1p(std::exp(y[at] + bias[at])) * kept(at);
    });
    const Array expected_dx = by_rows(
        shape, [&](const Index& at) { return dy[at] * kept(at) * (options.log ? 1 : y[at]); },
        [&](const Index& at, double sum) {
          return 0.75 * (options.log ? dy[at] * kept(at) - std::exp(y[at]) * sum
                                     : y[at] * (dy[at] * kept(at) - sum));
        });
    Array stored_y(accumulator_of(dtype), shape);
    y.for_each([&](const Index& at) { stored_y.set(at, y[at]); });

    SoftmaxOptions fused = options;
    fused.post_ops = {{PostOp::kAdd}, {PostOp::kSoftRelu}};
    for (const CpuIsa isa : supported_cpu_isas()) {
      SCOPED_TRACE(testing::Message() << cpu_isa_name(isa) << " case " << number << ": " << shape);
      Array out(dtype, shape);
      Array dx(dtype, shape);
      run<SoftmaxPlan>(isa, SoftmaxTensors{.x = x.tensor(), .out = out.tensor(), .operands = {bias.tensor()}},
                       fused);
      run<SoftmaxBackwardPlan>(isa, SoftmaxBackwardTensors{dy.tensor(), stored_y.tensor(), dx.tensor()},
                               options);
      EXPECT_LE(relative_error(out, expected_out), GetParam().result);
      EXPECT_LE(relative_error(dx, expected_dx), GetParam().gradient);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, CpuSoftmax, testing::ValuesIn(kTolerances),
                         testing::PrintToStringParamName());

TEST(Softmax, QuantisesABlockedTensorInPlaceOnEveryInstructionSet) {
  for (const CpuIsa isa : supported_cpu_isas()) {
    std::vector<int8_t> values(32, -100);
    const Tensor blocks(values.data(), DType::kI8, {2, 16});
    const SoftmaxOptions options{.src_scale = -2000, .blocked = Blocked{{20}, {{0, 16}}}};
    values[3] = 100;
    run<SoftmaxPlan>(isa, SoftmaxTensors{blocks, blocks}, options);
    std::vector<int8_t> expected(32, 0);
    expected[3] = -128;
    EXPECT_EQ(values, expected) << cpu_isa_name(isa);
  }
}

TEST(Softmax, RefusesWhatOnlyACppCallerCanGetWrong) {
  Array x(DType::kF32, {2, 3});
  Array mask(DType::kU8, {2, 3});
  const float two = 2;
  const auto expect_refusal = [&](SoftmaxTensors tensors, const SoftmaxOptions& options, const char* reason) {
    tensors.x = tensors.out = x.tensor();
    EXPECT_THAT([&] { softmax(Context::cpu(), tensors, options); },
                ThrowsMessage<ValueError>(HasSubstr(reason)));
  };
  SoftmaxTensors with_mask;
  with_mask.mask = mask.tensor();
  SoftmaxTensors with_scale;
  with_scale.scales.src = ConstTensor(&two, DType::kF32, {1});
  expect_refusal({}, {.post_ops = {{PostOp::kMul}}}, "operands has 0 tensors, expected 1");
  expect_refusal({}, {.post_ops = {{static_cast<PostOp::Kind>(200)}}}, "unknown kind 200");
  expect_refusal({}, {.dropout = Dropout{Scalar<float>::at(&two)}}, "p is 2");
  expect_refusal(with_mask, {}, "without dropout");
  expect_refusal(with_scale, {.src_scale = 3}, "src_scale is given as 3 and as a tensor");
}

TEST(CpuSoftmaxPlan, FollowsAScaleInMemoryPastTheRangeOfF32) {
  const float x[] = {0, -0x1p-120F};
  std::array<float, 2> out{};
  double scale = 0;
  SoftmaxTensors tensors{.x = {x, DType::kF32, {2}}, .out = {out.data(), DType::kF32, {2}}};
  tensors.scales.logit = ConstTensor(&scale, DType::kF64, {1});
  const SoftmaxPlan plan(Context::cpu(), tensors, {.log = true});
  for (const double next : {0x1p200, 1.0}) {
    scale = next;
    plan.run(tensors, DirtyWorkspace(plan).get());
    EXPECT_FLOAT_EQ(out[1], scale == 1 ? -std::log(2.0F) : -0x1p80F);
  }
}

}  // namespace
}  // namespace seqkern::test
