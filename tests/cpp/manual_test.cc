// The C++ fragments of docs/. Each test provides the variables that its page speaks of, and checks the
// result. The whole program of docs/cpp.md is run by tests/packages/library.sh.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <vector>

#include "seqkern/seqkern.h"

namespace seqkern::test {
namespace {

using testing::FloatNear;

// Attention over equal values gives those values.
void expect_all_ones(const std::vector<float>& result) {
  EXPECT_THAT(result, testing::Each(FloatNear(1, 1e-5F)));
}

TEST(Manual, Softmax) {
  const Context context = Context::cpu();
  std::vector<float> zeros(4), addends{-1, 0, 0.5, 2}, result(4);
  const Tensor x(zeros.data(), DType::kF32, {1, 4});
  const Tensor bias(addends.data(), DType::kF32, {4});
  const Tensor out(result.data(), DType::kF32, {1, 4});
#include "manual/softmax.cpp"  // NOLINT(bugprone-suspicious-include)
  EXPECT_THAT(result, testing::Pointwise(FloatNear(1e-6F), {0.0F, 0.25F, 0.75F, 1.0F}));
}

TEST(Manual, BeamSearch) {
  const std::string path = testing::TempDir() + "seqkern_manual_" + std::to_string(getpid()) + ".arpa";
  std::ofstream(path) << "\\data\\\nngram 1=2\n\\1-grams:\n-9 a\n-1 b\n\\end\\\n";
  const std::vector<std::string> tokens{"a", "b", "|", ""};
  const std::vector<float> scores{1, 0, -99, -99};
  const ConstTensor logits(scores.data(), DType::kF32, {1, 1, 4});
#include "manual/beam-search.cpp"  // NOLINT(bugprone-suspicious-include)
  unlink(path.c_str());
  EXPECT_THAT(labels, testing::ElementsAre(1));
}

TEST(Manual, Cuda) {
  if (cuda_devices().empty()) GTEST_SKIP() << "no CUDA device";
  const int device = cuda_devices()[0].index;
  CudaStream stream = nullptr;
  const Layout layout = Layout::dense(DType::kF32, {1, 2, 64, 64}, {DeviceType::kCuda, device});
  std::vector<float> ones(size_t{2} * 64 * 64, 1), result(ones.size());
  const CudaBuffer input(device, stream, ones.size() * sizeof(float));
  const CudaBuffer output(device, stream, input.size());
  input.upload(ones.data());
  const Tensor q(input.data(), layout);
  const AttentionTensors tensors{q, q, q, {output.data(), layout}};
#include "manual/cuda.cpp"  // NOLINT(bugprone-suspicious-include)
  output.download(result.data());
  expect_all_ones(result);
}

TEST(Manual, OpenCl) {
  if (opencl_devices().empty()) GTEST_SKIP() << "no OpenCL device";
  OpenClQueue queue = opencl_queue();
  std::vector<float> ones(size_t{8} * 512 * 64, 1), result(ones.size());
  const OpenClBuffer own(queue, ones.size() * sizeof(float));
  own.upload(ones.data());
  OpenClMemory memory = own.memory();
  float* host = result.data();
#include "manual/opencl.cpp"  // NOLINT(bugprone-suspicious-include)
  expect_all_ones(result);
}

}  // namespace
}  // namespace seqkern::test
