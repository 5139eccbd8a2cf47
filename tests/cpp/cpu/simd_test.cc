#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "core/half.h"
#include "cpu/simd_probe.h"
#include "seqkern/context.h"

namespace seqkern::cpu {
namespace {

constexpr int64_t kCount = SimdProbe::kCount;

class Simd : public testing::TestWithParam<CpuIsa> {
 protected:
  static const SimdProbe& probe() {
    if (GetParam() == CpuIsa::kGeneric) return generic::kProbe;
#ifdef __aarch64__
    return neon::kProbe;
#else
    return GetParam() == CpuIsa::kAvx2 ? avx2::kProbe : avx512::kProbe;
#endif
  }
};

template <class T>
double worst_relative_error(void (*function)(T*), long double (*exact)(long double), double low,
                            double high) {
  std::vector<T> inputs(kCount);
  for (int64_t at = 0; at < kCount; ++at)
    inputs[at] = static_cast<T>(low + (high - low) * (static_cast<double>(at) + 0.5) / kCount);
  std::vector<T> results = inputs;
  function(results.data());
  double worst = 0;
  for (int64_t at = 0; at < kCount; at += 7) {
    const auto error = static_cast<double>(std::abs(results[at] / exact(inputs[at]) - 1));
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

template <class T>
T value_at(void (*function)(T*), double input) {
  std::vector<T> numbers(kCount, static_cast<T>(input));
  function(numbers.data());
  return numbers.back();
}

template <class T>
void expect_exp2(void (*exp2)(T*), double tolerance) {
  EXPECT_LT(worst_relative_error(exp2, exp2l, -125, 64), tolerance);
  EXPECT_EQ(value_at(exp2, 0), 1);
  for (const double low : {-2000.0, -1e30, -double{INFINITY}}) EXPECT_EQ(value_at(exp2, low), 0);
  EXPECT_TRUE(std::isnan(value_at(exp2, NAN)));
}

template <class T>
void expect_tanh(void (*tanh)(T*), double tolerance) {
  for (const double reach : {1e-20, 1.0, 50.0})
    EXPECT_LT(worst_relative_error(tanh, tanhl, -reach, reach), tolerance);
  EXPECT_EQ(value_at(tanh, INFINITY), 1);
  EXPECT_EQ(value_at(tanh, -INFINITY), -1);
  EXPECT_TRUE(std::isnan(value_at(tanh, NAN)));
}

TEST_P(Simd, Exp2) {
  expect_exp2(probe().exp2_f32, 3e-7);
  expect_exp2(probe().exp2_f64, 1e-15);
}

TEST_P(Simd, Tanh) {
  expect_tanh(probe().tanh_f32, 1e-6);
  expect_tanh(probe().tanh_f64, 2e-15);
  expect_tanh(probe().mostly_small_tanh, 1e-6);
}

// The backward of attention groups the scores differently from the forward, and must find the same ones.
TEST_P(Simd, SmallTanhDoesNotDependOnItsNeighbours) {
  for (const float neighbour : {5.0F, NAN}) {
    std::vector<float> alone(kCount);
    for (int64_t at = 0; at < kCount; ++at) alone[at] = 2 * static_cast<float>(at) / kCount;
    std::vector<float> mixed = alone;
    for (int64_t at = 0; at < kCount; at += 3) mixed[at] = neighbour;
    probe().mostly_small_tanh(alone.data());
    probe().mostly_small_tanh(mixed.data());
    for (int64_t at = 1; at < kCount; at += 3) ASSERT_EQ(mixed[at], alone[at]) << at;
  }
}

template <class Half>
void expect_scalar_conversions(const SimdProbe& probe, DType dtype) {
  const auto are_same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  std::vector<uint16_t> halves(kCount);
  std::iota(halves.begin(), halves.end(), 0);
  std::vector<float> floats(kCount);
  probe.widen(dtype, halves.data(), floats.data());
  for (int64_t at = 0; at < kCount; ++at) ASSERT_PRED2(are_same, floats[at], bits_as<Half>(halves[at]));
  // Every upper half, with lower halves that include both types' ties.
  for (uint32_t at = 0; at < kCount; ++at)
    floats[at] = bits_as<float>(at << 16 | (at % 17 * 0x1000 & 0xffff) | at % 3 / 2);
  probe.narrow(dtype, floats.data(), halves.data());
  for (int64_t at = 0; at < kCount; ++at) ASSERT_PRED2(are_same, bits_as<Half>(halves[at]), Half(floats[at]));
}

TEST_P(Simd, ConvertsAsScalarCodeDoes) {
  expect_scalar_conversions<Float16>(probe(), DType::kF16);
  expect_scalar_conversions<BFloat16>(probe(), DType::kBF16);
}

INSTANTIATE_TEST_SUITE_P(Isas, Simd, testing::ValuesIn(supported_cpu_isas()),
                         [](const auto& instance) { return std::string(cpu_isa_name(instance.param)); });

}  // namespace
}  // namespace seqkern::cpu
