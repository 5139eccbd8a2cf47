// The choice of kernels, for devices that need not be there.
#include "cuda/attention/select.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cuda/attention/mma/tiling.h"
#include "cuda/longformer/select.h"
#include "seqkern/error.h"

namespace seqkern::cuda {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr DeviceInfo kH100{0, 90, 132, 227 << 10, 50 << 20};
constexpr DeviceInfo kRtx4090{0, 89, 128, 99 << 10, 72 << 20};
constexpr DeviceInfo kB200{0, 100, 148, 227 << 10, 126 << 20};

alignas(16) char memory[32];

struct Sizes {
  int64_t batch = 4;
  int64_t q_heads = 16;
  int64_t kv_heads = 16;
  int64_t q_len = 4096;
  int64_t k_len = 4096;
  int64_t channels = 128;
  DType dtype = DType::kBF16;

  Tensor like_q() const { return {memory, dtype, {batch, q_heads, q_len, channels}}; }
  Tensor like_k() const { return {memory, dtype, {batch, kv_heads, k_len, channels}}; }

  AttentionInputs inputs() const {
    const ConstHeadsView q = heads_view<const void>(like_q());
    const ConstHeadsView k = heads_view<const void>(like_k());
    return {dtype, batch, batch, q_heads, kv_heads, q_len, k_len, channels, channels, q,
            k,     k,     {},    1,       {},       0,     {},    false,    {}};
  }

  AttentionProblem forward() const { return {inputs(), heads_view(like_q()), {}}; }

  AttentionBackwardProblem backward() const {
    const AttentionInputs given = inputs();
    const ConstHeadsView lse = heads_view(ConstTensor(memory, DType::kF32, {batch, q_heads, q_len}));
    return {
        given, given.q, given.q, lse, {}, heads_view(like_q()), heads_view(like_k()), heads_view(like_k()),
        {},    false};
  }
};

template <class Problem>
std::string name_for(const Problem& problem, const DeviceInfo& device = kH100) {
  return select_kernel(problem, device, device.best_path()).name;
}

TEST(CudaSelection, KeepsHoppersKernelsToHopper) {
  EXPECT_THAT(name_for(Sizes{}.forward()), StartsWith("hopper"));
  EXPECT_THAT(name_for(Sizes{}.backward()), StartsWith("hopper"));
  for (const DeviceInfo& device : {kRtx4090, kB200}) {
    EXPECT_EQ(name_for(Sizes{}.forward(), device), "ampere");
    EXPECT_THAT(name_for(Sizes{}.backward(), device), StartsWith("ampere"));
  }
}

TEST(CudaSelection, ObeysTheCap) {
  for (const CudaPath path : {CudaPath::kPlain, CudaPath::kAmpere}) {
    EXPECT_EQ(select_kernel(Sizes{}.forward(), kH100, path).name, cuda_path_name(path));
    EXPECT_EQ(select_kernel(Sizes{}.backward(), kH100, path).name, cuda_path_name(path));
  }
  EXPECT_THROW(parse_cuda_path("volta"), ValueError);
}

TEST(CudaSelection, GivesFloat32ToAmpereAndRefusesFloat64) {
  EXPECT_EQ(name_for(Sizes{.dtype = DType::kF32}.forward()), "ampere");
  EXPECT_EQ(name_for(Sizes{.dtype = DType::kF32}.backward()), "ampere_two_pass");
  EXPECT_THAT([] { name_for(Sizes{.dtype = DType::kF64}.forward()); },
              ThrowsMessage<BackendError>(HasSubstr("float64")));
}

TEST(CudaSelection, AddsWithAtomicsOnlyWhereAllowedAndWhereTheTilesFit) {
  AttentionBackwardProblem problem = Sizes{}.backward();
  EXPECT_EQ(name_for(problem, kB200), "ampere");
  EXPECT_EQ(name_for(problem, kRtx4090), "ampere_two_pass");
  problem.deterministic = true;
  EXPECT_EQ(name_for(problem, kB200), "ampere_two_pass");
}

TEST(CudaSelection, KeepsWideHeadsOnTheTensorCores) {
  EXPECT_EQ(name_for(Sizes{.channels = 512}.forward()), "hopper");
  EXPECT_EQ(name_for(Sizes{.channels = 512}.forward(), kRtx4090), "ampere");
  EXPECT_EQ(name_for(Sizes{.channels = 1024}.forward()), "ampere");
  EXPECT_EQ(name_for(Sizes{.channels = 512}.backward()), "ampere_two_pass");
}

TEST(CudaSelection, LeavesOddRowsToThePlainPath) {
  for (const int64_t channels : {0, 1, 36, 260, 1020}) {
    EXPECT_EQ(name_for(Sizes{.channels = channels}.forward()), "plain") << channels;
    EXPECT_EQ(name_for(Sizes{.channels = channels}.backward()), "plain") << channels;
  }
  AttentionProblem shifted = Sizes{}.forward();
  shifted.v.data = memory + 2;
  EXPECT_EQ(name_for(shifted), "plain");
}

TEST(CudaSelection, KeepsABroadcastDoutOnTheFastPath) {
  AttentionBackwardProblem problem = Sizes{}.backward();
  problem.dout = heads_view(ConstTensor(memory, DType::kBF16, {}));
  EXPECT_THAT(name_for(problem), StartsWith("hopper"));
  EXPECT_EQ(name_for(problem, kB200), "ampere");
  problem.dout = heads_view(ConstTensor(memory, DType::kBF16, {1, 1, 1, 128}));
  EXPECT_THAT(name_for(problem), StartsWith("hopper"));
}

TEST(CudaSelection, PacksAGroupsHeadsForFewKeysToo) {
  EXPECT_EQ(name_for(Sizes{32, 64, 8, 1, 128}.forward()), "warp_decode");
  EXPECT_EQ(name_for(Sizes{256, 64, 8, 1, 128}.forward()), "ampere_decode");
}

TEST(CudaSelection, SplitsTheKeysOfFewQueries) {
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 1, 2048}.forward()), "warp_decode");
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 8, 2048}.forward()), "hopper_decode");
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 1, 32768}.forward()), "hopper_decode");
  EXPECT_EQ(name_for(Sizes{32, 32, 8, 1, 4096}.forward()), "hopper_decode");
  EXPECT_EQ(name_for(Sizes{32, 32, 8, 1, 4096}.forward(), kRtx4090), "warp_decode");
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 1, 32768, 256}.forward()), "ampere_decode");
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 16, 32768}.forward(), kRtx4090), "ampere_split");
  EXPECT_EQ(name_for(Sizes{1, 32, 8, 32, 32768}.forward()), "ampere_split");
}

TEST(CudaSelection, ReadsALatentCacheOnce) {
  AttentionProblem problem = Sizes{32, 128, 1, 1, 4096, 576}.forward();
  EXPECT_NE(name_for(problem), "hopper_latent");
  problem.value_dim = 512;
  EXPECT_EQ(name_for(problem), "hopper_latent");
}

TEST(CudaSelection, KeepsCachesOfBytesOnTheTensorCores) {
  const auto name_with_bytes = [](const Sizes& sizes) {
    AttentionProblem problem = sizes.forward();
    problem.k = problem.v = heads_view(
        ConstTensor(memory, DType::kI8, {sizes.batch, sizes.kv_heads, sizes.k_len, sizes.channels}));
    return name_for(problem);
  };
  EXPECT_EQ(name_with_bytes({32, 32, 8, 1, 4096}), "warp_decode");
  EXPECT_EQ(name_with_bytes({}), "ampere");
  EXPECT_EQ(name_with_bytes({.channels = 576}), "ampere");
  EXPECT_EQ(name_with_bytes({.dtype = DType::kF32}), "plain");
}

TEST(CudaSelection, BoundsTheForwardsWorkspace) {
  for (const CudaPath path : {CudaPath::kPlain, CudaPath::kAmpere, CudaPath::kHopper}) {
    for (const int64_t batch : {1, 3, 64}) {
      for (const int64_t q_len : {1, 8, 100, 4096}) {
        for (const int64_t channels : {64, 256, 1024}) {
          const Sizes sizes{batch, 32, 8, q_len, 1 << 17, channels};
          EXPECT_LE(select_kernel(sizes.forward(), kH100, path).workspace_size, 32 << 20);
        }
      }
    }
  }
}

TEST(CudaSelection, RefusesLengthsBeyondItsIndices) {
  EXPECT_THROW(name_for(Sizes{1, 1, 1, 1, int64_t{1} << 31, 8}.forward()), BackendError);
}

// Of as many queries as keys, with is_global on the device.
TokenRoles roles_for(const Sizes& sizes) {
  return {{{memory, DType::kBool, false, 1}, sizes.k_len}, {}, sizes.k_len, false};
}

LongformerProblem longformer(const Sizes& sizes) {
  return {sizes.forward(), sizes.forward(), roles_for(sizes)};
}

LongformerBackwardProblem longformer_backward(const Sizes& sizes) {
  return {sizes.backward(), sizes.backward(), roles_for(sizes), true, true, true};
}

TEST(CudaSelection, GivesLongformerTheFastestPathThatFits) {
  EXPECT_EQ(name_for(longformer({})), "hopper");
  EXPECT_EQ(name_for(longformer_backward({})), "hopper");
  EXPECT_EQ(name_for(longformer({}), kRtx4090), "ampere");
  EXPECT_EQ(name_for(longformer_backward({}), kRtx4090), "ampere");
  EXPECT_EQ(name_for(longformer({.dtype = DType::kF32})), "ampere");
  EXPECT_EQ(name_for(longformer_backward({.dtype = DType::kF32})), "ampere");
  EXPECT_EQ(name_for(longformer({.channels = 256}), kRtx4090), "plain");
  EXPECT_EQ(name_for(longformer({.channels = 36})), "plain");
  EXPECT_EQ(name_for(longformer_backward({.channels = 36})), "plain");
  EXPECT_THAT([] { name_for(longformer({.dtype = DType::kF64})); },
              ThrowsMessage<BackendError>(HasSubstr("float64")));
}

TEST(CudaSelection, GivesLongformersDeterministicBackwardToAmpere) {
  LongformerBackwardProblem problem = longformer_backward({});
  problem.ordinary.deterministic = problem.global.deterministic = true;
  EXPECT_EQ(name_for(problem), "ampere");
}

TEST(CudaSelection, ObeysTheCapForLongformer) {
  for (const CudaPath path : {CudaPath::kPlain, CudaPath::kAmpere}) {
    EXPECT_EQ(select_kernel(longformer({}), kH100, path).name, cuda_path_name(path));
    EXPECT_EQ(select_kernel(longformer_backward({}), kH100, path).name, cuda_path_name(path));
  }
}

TEST(CudaSelection, KeepsNoTileForEachHeadOfLongformersBackwardOnAmpere) {
  LongformerBackwardProblem problem = longformer_backward({4096, 16, 16, 8, 8, 64});
  EXPECT_LE(select_kernel(problem, kRtx4090, CudaPath::kAmpere).workspace_size, size_t{32} << 20);
  problem.ordinary.deterministic = problem.global.deterministic = true;
  EXPECT_LE(select_kernel(problem, kH100, CudaPath::kHopper).workspace_size, size_t{32} << 20);
}

TEST(CudaSelection, BoundsLongformersForwardWorkspace) {
  for (const int64_t batch : {1, 3, 64, 128}) {
    for (const int64_t length : {1, 4096, 1 << 17}) {
      for (const int64_t channels : {8, 128, 1024}) {
        const LongformerProblem problem = longformer({batch, 12, 12, length, length, channels});
        EXPECT_LE(select_kernel(problem, kH100, CudaPath::kHopper).workspace_size,
                  (32 << 20) + 5 * batch * length);
      }
    }
  }
}

TEST(CudaSelection, HasOnlyTilingsThatFitTheSmallestSharedMemory) {
  using enum mma::Pass;
  using enum mma::Format;
  for (const mma::Format format : {kF16, kBF16, kF32, kPlain}) {
    for (const mma::Pass pass : {kForward, kDecode, kQueryGradient, kKeyGradient, kMaskGradient}) {
      for (const int channels : {64, 128, 256}) {
        if ((format == kPlain || pass == kMaskGradient) && channels != mma::kChunkChannels) continue;
        EXPECT_LE((mma::Variant{pass, format, channels}.shared_memory()), kRtx4090.shared_memory);
      }
    }
  }
}

}  // namespace
}  // namespace seqkern::cuda
