// The choice of a matmul kernel, for devices that need not be there. No problem here is one for cuBLASLt.
#include <gtest/gtest.h>

#include "cuda/matmul/select.h"
#include "seqkern/error.h"

namespace seqkern::cuda {
namespace {

constexpr DeviceInfo kHopper{0, 90, 132, 227 << 10, 50 << 20};
constexpr size_t kMostWorkspace = 64 << 20;

alignas(16) char memory[16];

// (items, heads, m, k) times (1, heads, k, n), all row-major.
MatmulProblem shared_y(DType dtype, int64_t m, int64_t k, int64_t n) {
  constexpr int64_t kItems = 64;
  constexpr int64_t kHeads = 16;
  return {.x = memory,
          .y = memory,
          .out = memory,
          .x_dtype = dtype,
          .y_dtype = dtype,
          .out_dtype = is_floating(dtype) ? dtype : DType::kF32,
          .m = {m, {k, 0, n}},
          .n = {n, {0, 1, 1}},
          .k = {k, {1, n, 0}},
          .batches = {2, {{kItems, {kHeads * m * k, 0, kHeads * m * n}}, {kHeads, {m * k, k * n, m * n}}}},
          .sums = {},
          .scale = 1,
          .scales = {},
          .scaled_axis = ScaledAxis::kN};
}

TEST(CudaMatmulChoice, FollowsTypesSizesAndThePath) {
  const auto name = [](const MatmulProblem& problem, CudaPath path = CudaPath::kHopper) {
    return select_kernel(problem, kHopper, path).name;
  };
  EXPECT_STREQ(name(shared_y(DType::kBF16, 256, 1024, 1024)), "hopper");
  EXPECT_STREQ(name(shared_y(DType::kBF16, 256, 1024, 1024), CudaPath::kAmpere), "ampere");
  EXPECT_STREQ(name(shared_y(DType::kBF16, 256, 1024, 1024), CudaPath::kPlain), "direct");
  EXPECT_STREQ(name(shared_y(DType::kF32, 256, 1024, 1024)), "ampere");
  EXPECT_STREQ(name(shared_y(DType::kF16, 256, 1001, 1024)), "hopper_packed");
  EXPECT_STREQ(name(shared_y(DType::kI8, 256, 1024, 1024)), "hopper_packed");
  EXPECT_STREQ(name(shared_y(DType::kI8, 256, 1024, 1024), CudaPath::kAmpere), "ampere_packed");
  EXPECT_STREQ(name(shared_y(DType::kBF16, 16, 16, 16)), "tiny");
  EXPECT_STREQ(name(shared_y(DType::kF32, 4, 4, 4)), "direct");
  EXPECT_THROW(name(shared_y(DType::kF64, 4, 4, 4)), BackendError);
}

TEST(CudaMatmulChoice, BoundsTheWorkspace) {
  const auto size = [](const MatmulProblem& problem) {
    return select_kernel(problem, kHopper, CudaPath::kHopper).workspace_size;
  };
  EXPECT_EQ(size(shared_y(DType::kBF16, 256, 1024, 1024)), 0);
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kI8}) {
    for (const int64_t side : {3, 17, 1001, 8192, 100001}) {
      for (const int64_t k : {3, 1001, 8192, 1000001}) {
        EXPECT_LE(size(shared_y(dtype, side, k, side)), kMostWorkspace) << dtype << ' ' << side << ' ' << k;
      }
    }
  }
}

}  // namespace
}  // namespace seqkern::cuda
