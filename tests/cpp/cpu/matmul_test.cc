// The matmul kernels of every instruction set that the machine has, through plans. The Python suite goes
// further, but cannot run under an emulator.
#include "seqkern/matmul.h"

#include <gtest/gtest.h>

#include "support/array.h"
#include "support/tolerance.h"
#include "support/workspace.h"

namespace seqkern::test {
namespace {

struct Sizes {
  int64_t batch;
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

// For the small, the thin and the blocked kernel.
constexpr Sizes kSizes[] = {
    {5, 7, 9, 16}, {2, 1, 150, 77}, {1, 70, 90, 3}, {2, 15, 301, 37}, {1, 7, 2100, 17}};

void randomise(Array& array, Random& random) {
  const DType dtype = array.layout().dtype;
  if (is_floating(dtype)) {
    array.fill_normal(random);
  } else {
    array.fill(
        [&] { return static_cast<double>(between(random, 0, 255) - (dtype == DType::kI8 ? 128 : 0)); });
  }
}

// Sums over the batch where `shape` has none.
Array reference(const Array& x, bool trans_x, const Array& y, bool trans_y, const Dims& shape) {
  const int64_t batch = std::max(x.layout().size(0), y.layout().size(0));
  Array product(DType::kF64, shape);
  product.for_each([&](const Index& index) {
    const auto [own_item, row, column, unused] = index;
    double sum = 0;
    for (int64_t item = own_item; item < own_item + batch / shape[0]; ++item) {
      for (int64_t k = 0; k < x.layout().size(trans_x ? 1 : 2); ++k) {
        sum += x[trans_x ? Index{item, k, row} : Index{item, row, k}] *
               y[trans_y ? Index{item, column, k} : Index{item, k, column}];
      }
    }
    product.set(index, sum);
  });
  return product;
}

template <class AnyPlan, class Tensors>
void run(CpuIsa isa, const Tensors& tensors) {
  const AnyPlan plan(Context::cpu({.max_isa = isa}), tensors);
  plan.run(tensors, DirtyWorkspace(plan).get());
}

void check_forward(DType x_type, DType y_type, DType out_type, double tolerance) {
  Random random(static_cast<uint64_t>(x_type));
  for (const auto& [batch, rows, depth, columns] : kSizes) {
    Array x(x_type, {batch, rows, depth}, random);
    Array y(y_type, {one_of<int64_t>(random, {1, batch}), depth, columns}, random);
    randomise(x, random);
    randomise(y, random);
    const Array expected = reference(x, false, y, false, {batch, rows, columns});
    for (const CpuIsa isa : supported_cpu_isas()) {
      Array out(out_type, expected.layout().shape, random);
      run<MatmulPlan>(isa, MatmulTensors{x.tensor(), y.tensor(), out.tensor()});
      EXPECT_LE(relative_error(out, expected), tolerance)
          << cpu_isa_name(isa) << ' ' << x_type << x.layout().shape << y.layout().shape;
    }
  }
}

TEST(CpuMatmul, FloatsMatchTheReference) {
  for (const Tolerance& type : kTolerances) check_forward(type.dtype, type.dtype, type.dtype, type.result);
}

TEST(CpuMatmul, FewRowsMeetALinearLayersWeights) {
  Random random(0);
  for (const Tolerance& type : kTolerances) {
    for (const auto& [rows, depth] : {std::pair<int64_t, int64_t>{7, 72}, {18, 1101}}) {
      constexpr int64_t kColumns = 259;
      // These layouts are dense, so that the depth is contiguous in both.
      Array x(type.dtype, {1, rows, depth});
      Array y(type.dtype, {1, kColumns, depth});
      randomise(x, random);
      randomise(y, random);
      const Array expected = reference(x, false, y, true, {1, rows, kColumns});
      for (const CpuIsa isa : supported_cpu_isas()) {
        Array out(type.dtype, expected.layout().shape);
        run<MatmulPlan>(isa, MatmulTensors{x.tensor(), y.tensor().permute({0, 2, 1}), out.tensor()});
        EXPECT_LE(relative_error(out, expected), type.result)
            << cpu_isa_name(isa) << ' ' << type.dtype << rows;
      }
    }
  }
}

TEST(CpuMatmul, IntegersAreExact) {
  for (const DType x_type : {DType::kI8, DType::kU8}) {
    for (const DType y_type : {DType::kI8, DType::kU8}) check_forward(x_type, y_type, DType::kI32, 0);
  }
}

TEST(CpuMatmul, IntegerSumsPassTheRangeOfInt32) {
  constexpr int64_t kDepth = 200000;
  const std::vector<uint8_t> x(5 * kDepth, 255);
  const std::vector<int8_t> y(5 * kDepth, -128);
  for (const CpuIsa isa : supported_cpu_isas()) {
    std::vector<float> out(25);
    run<MatmulPlan>(isa, MatmulTensors{{x.data(), DType::kU8, {5, kDepth}},
                                       {y.data(), DType::kI8, {kDepth, 5}},
                                       {out.data(), DType::kF32, {5, 5}}});
    EXPECT_EQ(out, std::vector<float>(25, -255.0F * 128 * kDepth)) << cpu_isa_name(isa);
  }
}

TEST(CpuMatmul, IntegerResultsRoundToEvenAndSaturate) {
  const int8_t one = 1;
  const int8_t y[] = {1, 3, 5, -3, 100, -100, 1};
  const float scales[] = {0.5, 0.5, 0.5, 0.5, 1e30, 1e30, NAN};
  for (const CpuIsa isa : supported_cpu_isas()) {
    std::array<int8_t, 7> out{};
    run<MatmulPlan>(isa, MatmulTensors{{&one, DType::kI8, {1}},
                                       {y, DType::kI8, {1, 7}},
                                       {out.data(), DType::kI8, {7}},
                                       ConstTensor{scales, DType::kF32, {7}}});
    EXPECT_EQ(out, (std::array<int8_t, 7>{0, 2, 2, -2, 127, -128, 0})) << cpu_isa_name(isa);
  }
}

TEST(CpuMatmul, GradientsShareOneWorkspace) {
  Random random(0);
  Array x(DType::kF32, {3, 20, 70}, random);
  Array y(DType::kF32, {1, 70, 66}, random);
  Array dout(DType::kF32, {3, 20, 66}, random);
  for (Array* array : {&x, &y, &dout}) randomise(*array, random);
  const Array expected_dx = reference(dout, false, y, true, x.layout().shape);
  const Array expected_dy = reference(x, true, dout, false, y.layout().shape);
  for (const CpuIsa isa : supported_cpu_isas()) {
    Array dx(DType::kF32, x.layout().shape, random);
    Array dy(DType::kF32, y.layout().shape, random);
    run<MatmulBackwardPlan>(
        isa, MatmulBackwardTensors{dout.tensor(), x.tensor(), y.tensor(), dx.tensor(), dy.tensor()});
    EXPECT_LE(relative_error(dx, expected_dx), 1e-4) << cpu_isa_name(isa);
    EXPECT_LE(relative_error(dy, expected_dy), 1e-4) << cpu_isa_name(isa);
  }
}

TEST(CpuMatmul, SplitsAndMergesHeadsInPlace) {
  const float tokens[] = {1, 2, 3, 4, 5, 6, 7, 8};     // Two, with two heads of two channels.
  const float weights[] = {0, 1, 1, 0, 10, 0, 0, 10};  // The first head swaps its channels.
  std::array<float, 8> merged{};
  const auto heads = [](auto tensor) { return tensor.reshape({0, 2, -1}).permute({1, 0, 2}); };
  matmul(Context::cpu(), {.x = heads(ConstTensor(tokens, DType::kF32, {2, 4})),
                          .y = {weights, DType::kF32, {2, 2, 2}},
                          .out = heads(Tensor(merged.data(), DType::kF32, {2, 4}))});
  EXPECT_EQ(merged, (std::array<float, 8>{2, 1, 30, 40, 6, 5, 70, 80}));
}

// The first to start takes the other's slices too: of rows in one shape, and of columns in the next.
TEST(CpuMatmul, WorkersMayRunOneAfterAnother) {
  const auto last_first = [](int count, void (*body)(void*, int), void* closure) {
    while (count > 0) body(closure, --count);
  };
  Random random(0);
  for (const auto& [batch, rows, depth, columns] : {Sizes{2, 500, 250, 70}, Sizes{1, 100, 600, 250}}) {
    Array x(DType::kF32, {batch, rows, depth}, random);
    Array y(DType::kF32, {batch, depth, columns}, random);
    for (Array* array : {&x, &y}) randomise(*array, random);
    Array alone(DType::kF32, {batch, rows, columns}, random);
    Array in_turns(DType::kF32, {batch, rows, columns}, random);
    matmul(Context::cpu({.threads = 1}), {x.tensor(), y.tensor(), alone.tensor()});
    matmul(Context::cpu({.threads = 2, .parallel_for = last_first}),
           {x.tensor(), y.tensor(), in_turns.tensor()});
    EXPECT_EQ(relative_error(in_turns, alone), 0) << rows;
  }
}

TEST(CpuMatmul, TheWorkspaceStaysSmallOnAnyNumberOfThreads) {
  const auto dense = [](const Dims& shape) { return Tensor(nullptr, DType::kBF16, shape); };
  const Tensor x = dense({64, 16, 4096, 4096});
  const Tensor y = dense({1, 16, 4096, 4096});
  for (const int threads : {1, 16, 192, 1024}) {
    const MatmulBackwardPlan plan(Context::cpu({.threads = threads}), {x, x, y, x, y});
    EXPECT_LE(plan.workspace_size(), size_t{64} << 20) << threads;
  }
}

}  // namespace
}  // namespace seqkern::test
