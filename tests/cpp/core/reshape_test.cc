#include <gmock/gmock.h>

#include "seqkern/error.h"
#include "seqkern/tensor.h"

namespace seqkern::test {
namespace {

Layout dense(const Dims& shape) { return Layout::dense(DType::kF32, shape); }

auto refuses(const char* words) { return testing::ThrowsMessage<ValueError>(testing::HasSubstr(words)); }

TEST(Reshape, KeepsAndInfersSizes) {
  EXPECT_EQ(dense({2, 5, 12}).reshape({0, 0, -1, 4}), dense({2, 5, 3, 4}));
  EXPECT_EQ(dense({2, 3, 4}).reshape({4, -1}), dense({4, 6}));
  EXPECT_EQ(dense({}).reshape({1, -1}), dense({1, 1}));
  EXPECT_EQ(dense({0, 6}).reshape({0, 2, 3}).shape, (Dims{0, 2, 3}));
}

TEST(Reshape, ViewsWhatIsEvenlySpaced) {
  const Layout slice{DType::kF32, {4, 1, 3, 6}, {-60, 7, -20, 2}, {}};
  EXPECT_EQ(slice.reshape({2, 6, 2, 3}).strides, (Dims{-120, -20, 6, 2}));
  const Layout broadcast{DType::kF32, {2, 3, 4}, {0, 0, 1}, {}};
  EXPECT_EQ(broadcast.reshape({6, 4}).strides, (Dims{0, 1}));
}

TEST(Reshape, RefusesWhatNeedsACopy) {
  EXPECT_THAT([] { dense({2, 5, 3, 4}).permute({0, 2, 1, 3}).reshape({0, 0, -1}); }, refuses("has no view"));
  EXPECT_THAT([] { dense({2, 3}).permute({1, 0}).reshape({2, 3}); }, refuses("has no view"));
}

TEST(Reshape, RefusesBadShapes) {
  EXPECT_THAT([] { dense({6}).reshape({4, -1}); }, refuses("the 6 elements"));
  EXPECT_THAT([] { dense({6}).reshape({-1, -1}); }, refuses("a single -1"));
  EXPECT_THAT([] { dense({6}).reshape({-2, -3}); }, refuses("no negative size"));
  EXPECT_THAT([] { dense({6}).reshape({6, 0}); }, refuses("keeps the size of dimension 1"));
  EXPECT_THAT([] { dense({0, 6}).reshape({0, -1}); }, refuses("can be inferred"));
  EXPECT_THAT([] { dense({6}).reshape({int64_t{1} << 40, int64_t{1} << 40}); }, refuses("2^63"));
}

TEST(Permute, MovesSizesAndStrides) {
  EXPECT_EQ(dense({2, 3, 4}).permute({-1, 0, 1}), (Layout{DType::kF32, {4, 2, 3}, {1, 12, 4}, {}}));
}

TEST(Permute, RefusesBadAxes) {
  EXPECT_THAT([] { dense({2, 3}).permute({0}); }, refuses("one for each dimension"));
  EXPECT_THAT([] { dense({2, 3}).permute({0, 2}); }, refuses("from -2 to 1"));
  EXPECT_THAT([] { dense({2, 3}).permute({1, -1}); }, refuses("no repeat of axis 1"));
}

}  // namespace
}  // namespace seqkern::test
