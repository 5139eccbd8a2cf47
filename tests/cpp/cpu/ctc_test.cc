// CTC's plans, and its kernels on every instruction set that the machine has. The Python suite goes further,
// but cannot run under an emulator.
#include "seqkern/ctc.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "seqkern/error.h"
#include "support/array.h"
#include "support/workspace.h"

namespace seqkern::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kFrames = 50;
constexpr int64_t kClasses = 19;
constexpr int64_t kLabels = 21;

// One item, whose blank is 0.
struct Item {
  Array logits;
  std::vector<int32_t> labels;
  int32_t count = kLabels;

  Item(DType dtype, Random& random) : logits(dtype, {kFrames, 1, kClasses}, random), labels(kLabels) {
    std::normal_distribution<double> normal;
    logits.for_each([&](const Index& index) { logits.set(index, normal(random)); });
    for (int32_t& label : labels) label = static_cast<int32_t>(between(random, 1, 4));
  }

  CtcLabels concatenated() const {
    return {{labels.data(), DType::kI32, {kLabels}}, ConstTensor(&count, DType::kI32, {1})};
  }

  std::vector<double> values() const {
    std::vector<double> all;
    logits.for_each([&](const Index& index) { all.push_back(logits[index]); });
    return all;
  }

  // The log-probability of all paths, or with a maximum for `combine` that of the best.
  template <class Combine>
  double log_probability(const std::vector<double>& given, Combine combine) const {
    std::vector<double> states(2 * kLabels + 1);
    states[0] = 1;
    for (int64_t frame = 0; frame < kFrames; ++frame) {
      const double* row = &given[frame * kClasses];
      double sum = 0;
      for (int64_t index = 0; index < kClasses; ++index) sum += std::exp(row[index]);
      for (int64_t state = 2 * kLabels; state >= 0; --state) {
        const int32_t label = state % 2 == 1 ? labels[state / 2] : 0;
        const bool may_skip = label != 0 && state > 1 && label != labels[state / 2 - 1];
        const double earlier = combine(state > 0 ? states[state - 1] : 0, may_skip ? states[state - 2] : 0);
        states[state] = combine(states[state], earlier) * std::exp(row[label]) / sum;
      }
    }
    return std::log(combine(states[2 * kLabels], states[2 * kLabels - 1]));
  }
};

void expect_loss(const Context& context, Item& item, double tolerance, Random& random) {
  const DType dtype = item.logits.layout().dtype;
  Array loss(accumulator_of(dtype), {1});
  Array grad(dtype, item.logits.layout().shape, random);
  const CtcLossTensors tensors{item.logits.tensor(), item.concatenated(), loss.tensor(), grad.tensor()};
  const CtcLossPlan plan(context, tensors, {.blank = 0});
  plan.run(tensors, DirtyWorkspace(plan).get());
  const double expected = -item.log_probability(item.values(), std::plus{});
  EXPECT_NEAR(loss[{}], expected, 1e-5 * expected);
  constexpr double kStep = 1e-6;
  for (int64_t frame = 0; frame < kFrames; frame += 3) {
    const int64_t index = between(random, 0, 5);
    std::vector<double> moved = item.values();
    moved[frame * kClasses + index] += kStep;
    const double slope = (-item.log_probability(moved, std::plus{}) - expected) / kStep;
    EXPECT_NEAR((grad[{frame, 0, index}]), slope, tolerance) << "frame " << frame;
  }
}

// A path that is made the likeliest in every frame decodes to its labels.
void expect_alignment_and_decoding(const Context& context, Item item) {
  std::vector<int32_t> path(kFrames);
  Array score(accumulator_of(item.logits.layout().dtype), {1});
  const Tensor classes(path.data(), DType::kI32, {1, kFrames});
  ctc_align(context, {item.logits.tensor(), item.concatenated(), classes, score.tensor()}, {.blank = 0});
  const double best = item.log_probability(item.values(), [](double a, double b) { return std::max(a, b); });
  EXPECT_NEAR(score[{}], best, -1e-5 * best);
  for (int64_t frame = 0; frame < kFrames; ++frame) item.logits.set({frame, 0, path[frame]}, 9);
  int32_t count = 0;
  ctc_greedy_decode(context, {item.logits.tensor(), classes, {&count, DType::kI32, {1}}}, {.blank = 0});
  path.resize(count);
  EXPECT_EQ(path, item.labels);
}

TEST(CpuCtc, MatchesTheReferenceOnEveryInstructionSet) {
  Random random(1);
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kF32, DType::kF16, DType::kBF16}) {
    Item item(dtype, random);
    for (const CpuIsa isa : supported_cpu_isas()) {
      SCOPED_TRACE(testing::Message() << cpu_isa_name(isa) << ' ' << dtype);
      const Context context = Context::cpu({.max_isa = isa});
      expect_loss(context, item, size_of(dtype) == 2 ? 4e-3 : 1e-5, random);
      expect_alignment_and_decoding(context, item);
    }
  }
}

TEST(CtcPlan, MaxLabelsShrinksTheWorkspaceAndIsChecked) {
  Random random(2);
  Item item(DType::kF32, random);
  Array loss(DType::kF32, {1});
  Array grad(DType::kF32, item.logits.layout().shape);
  const CtcLossTensors tensors{item.logits.tensor(), item.concatenated(), loss.tensor(), grad.tensor()};
  const CtcLossPlan plan(Context::cpu(), tensors, {.blank = 0, .max_labels = 3});
  EXPECT_LT(plan.workspace_size(), CtcLossPlan(Context::cpu(), tensors, {.blank = 0}).workspace_size());
  EXPECT_THAT([&] { plan.run(tensors, DirtyWorkspace(plan).get()); },
              ThrowsMessage<ValueError>(HasSubstr("item 0 has 21 labels, expected at most max_labels, 3")));
  EXPECT_TRUE(std::isnan(loss[{}]));
}

TEST(CtcLoss, TakesItsWorkspaceFromASourceAndChecksIt) {
  Random random(3);
  Item item(DType::kF64, random);
  Array loss(DType::kF64, {1});
  const CtcLossTensors tensors{item.logits.tensor(), item.concatenated(), loss.tensor()};
  const DirtyWorkspace memory(CtcLossPlan(Context::cpu(), tensors));
  EXPECT_THAT([&] { ctc_loss(Context::cpu(), tensors, {.blank = 0}, [](size_t) { return Workspace{}; }); },
              ThrowsMessage<ValueError>(HasSubstr("the workspace has 0 bytes")));
  ctc_loss(Context::cpu(), tensors, {.blank = 0}, [&](size_t) { return memory.get(); });
  EXPECT_NEAR(loss[{}], -item.log_probability(item.values(), std::plus{}), 1e-10);
}

}  // namespace
}  // namespace seqkern::test
