// Longformer's kernels on dirty workspaces, in cases that are small enough for compute-sanitizer.
#include <gtest/gtest.h>

#include <array>

#include "cuda/device_case.h"
#include "cuda/path_test.h"
#include "support/longformer_case.h"
#include "support/tolerance.h"

namespace seqkern::test {
namespace {

struct DeviceMemory : DeviceArrays {
  cudaStream_t stream;

  void run(const auto& plan, const auto& tensors) {
    plan.run(tensors, workspace(plan.workspace_size()));
    cuda_synchronize(0, stream);
  }
};

using CudaLongformer = CudaPathTest;

TEST_P(CudaLongformer, MatchesTheReference) {
  for (int seed = 0; seed < 12; ++seed) {
    const Tolerance& tolerance = kTolerances[1 + seed % 3];
    // Hopper's forward runs its global rows beside the others only for the longer heads.
    const Dims sizes = seed < 3 ? Dims{1, 1, 520, 8} : Dims{2, 1, 140, std::array{24, 64, 72}[seed / 3 - 1]};
    SCOPED_TRACE(testing::Message() << "case " << seed << ": " << tolerance << ' ' << sizes);
    LongformerCase drawn(tolerance.dtype, seed, sizes);
    const auto [expected, expected_twins] = drawn.reference();
    const auto [found, found_twins] = drawn.run(context(), DeviceMemory{{}, stream_});
    tolerance.expect_results(found, expected);
    tolerance.expect_gradients(found, expected);
    if (drawn.has_twins()) tolerance.expect_gradients(found_twins, expected_twins);
  }
}

INSTANTIATE_TEST_SUITE_P(Paths, CudaLongformer, testing::Values("plain", "ampere", "hopper"),
                         [](const auto& path) { return std::string(path.param); });

}  // namespace
}  // namespace seqkern::test
