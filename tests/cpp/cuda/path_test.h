// A test on device 0, with a stream of its own and the path that its parameter names.
#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <string_view>
#include <vector>

#include "seqkern/seqkern.h"

namespace seqkern::test {

#define ASSERT_CUDA(call) ASSERT_STREQ(cudaGetErrorName(call), "cudaSuccess")

class CudaPathTest : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    const std::vector<CudaDevice> devices = cuda_devices();
    if (devices.empty() || devices[0].index != 0) GTEST_SKIP() << "no CUDA device";
    if (path() > devices[0].paths.back()) GTEST_SKIP() << "the device lacks this path";
    ASSERT_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  void TearDown() override {
    if (!stream_) return;
    ASSERT_CUDA(cudaStreamDestroy(stream_));
  }

  static CudaPath path() { return parse_cuda_path(GetParam()); }
  Context context() const { return Context::cuda(0, stream_, {path()}); }

  cudaStream_t stream_ = nullptr;
};

}  // namespace seqkern::test
