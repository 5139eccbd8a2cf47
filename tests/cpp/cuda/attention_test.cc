// What only C++ callers see of the CUDA back end: plans on dirty workspaces, streams and graphs. The cases
// are small enough for compute-sanitizer. The Python suite goes further on the numbers.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "cuda/device_case.h"
#include "cuda/path_test.h"
#include "support/tolerance.h"

namespace seqkern::test {
namespace {

class CudaAttention : public CudaPathTest {
 protected:
  AttentionResults run(const AttentionCase& given) const {
    DeviceStep step(context(), given);
    step.run();
    cuda_synchronize(0, stream_);
    return step.results();
  }

  // With more items than one parcel of host lengths holds.
  static AttentionCase training_case() {
    constexpr int64_t kBatch = 500;
    Random random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    const auto normal = [&](DType dtype, const Dims& shape) {
      return Array(dtype, shape).fill_normal(random);
    };
    AttentionCase given{normal(DType::kBF16, {kBatch, 1, 40, 16}), normal(DType::kBF16, {kBatch, 1, 20, 16}),
                        normal(DType::kBF16, {kBatch, 1, 20, 16}), normal(DType::kBF16, {kBatch, 1, 40, 16}),
                        normal(DType::kF32, {kBatch, 1, 40}),      normal(DType::kF32, {1, 1, 40, 20})};
    given.kv_lengths = Array(DType::kI32, {kBatch}).fill([&] { return between(random, 0, 20); });
    given.options.deterministic = true;
    return given;
  }
};

void expect_close(const AttentionResults& found, const AttentionResults& expected) {
  const Tolerance& tolerance = *std::ranges::find(kTolerances, found.out.layout().dtype, &Tolerance::dtype);
  tolerance.expect_results(found, expected);
  tolerance.expect_gradients(found, expected);
}

TEST_P(CudaAttention, MatchesTheReference) {
  for (int seed = 0; seed < 18; ++seed) {
    AttentionCase drawn =
        AttentionCase::draw(std::array{DType::kBF16, DType::kF16, DType::kF32}[seed % 3], seed);
    const int64_t channels = std::array{24, 72, 136}[seed / 3 % 3];
    if (path() != CudaPath::kPlain || drawn.scale) drawn = with_aligned_rows(drawn, channels, channels);
    SCOPED_TRACE(testing::Message() << "case " << seed << ": " << drawn.describe());
    expect_close(run(drawn), drawn.reference());
  }
}

TEST_P(CudaAttention, NeitherWaitsForItsStreamNorRunsAheadOfIt) {
  const AttentionCase given = training_case();
  const AttentionResults expected = run(given);  // Also loads the kernels, for which the driver may wait.
  expect_close(expected, given.reference());
  DeviceStep step(context(), given);
  const AttentionResults untouched = step.results();

  std::atomic<bool> open = false;
  ASSERT_CUDA(cudaLaunchHostFunc(
      stream_, [](void* gate) { static_cast<std::atomic<bool>*>(gate)->wait(false); }, &open));
  step.run();
  EXPECT_TRUE(step.results().has_same_bytes_as(untouched));
  open = true;
  open.notify_one();
  cuda_synchronize(0, stream_);
  EXPECT_TRUE(step.results().has_same_bytes_as(expected));
}

TEST_P(CudaAttention, ReplaysFromAGraphWithTheDropoutOffsetOfTheMoment) {
  const CudaBuffer offset(0, nullptr, sizeof(uint64_t));
  AttentionCase given = training_case();
  given.options.dropout = Dropout{0.25F, 7, Scalar<uint64_t>::at(static_cast<uint64_t*>(offset.data()))};
  DeviceStep step(context(), given);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  ASSERT_CUDA(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
  step.run();
  ASSERT_CUDA(cudaStreamEndCapture(stream_, &graph));
  ASSERT_CUDA(cudaGraphInstantiate(&replay, graph, 0));

  for (const uint64_t value : {3, 4}) {
    offset.upload(&value);
    ASSERT_CUDA(cudaGraphLaunch(replay, stream_));
    cuda_synchronize(0, stream_);
    given.options.dropout = Dropout{0.25F, 7, value};
    EXPECT_TRUE(step.results().has_same_bytes_as(run(given))) << "offset " << value;
  }
  ASSERT_CUDA(cudaGraphExecDestroy(replay));
  ASSERT_CUDA(cudaGraphDestroy(graph));
}

TEST_P(CudaAttention, RunsOnAThreadThatHasNotUsedCuda) {
  const AttentionCase given = training_case();
  DeviceStep step(context(), given);
  std::jthread([&] { EXPECT_NO_THROW(step.run()); }).join();
  cuda_synchronize(0, stream_);
  EXPECT_TRUE(step.results().has_same_bytes_as(run(given)));
}

INSTANTIATE_TEST_SUITE_P(Paths, CudaAttention, testing::Values("plain", "ampere", "hopper"),
                         [](const auto& path) { return std::string(path.param); });

TEST(CudaContext, RefusesAMissingDevice) { EXPECT_THROW(Context::cuda(1000), BackendError); }

}  // namespace
}  // namespace seqkern::test
