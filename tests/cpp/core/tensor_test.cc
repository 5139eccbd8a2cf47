#include "seqkern/tensor.h"

#include <gtest/gtest.h>

#include "seqkern/error.h"

namespace seqkern::test {
namespace {

TEST(Layout, DenseIsRowMajor) { EXPECT_EQ(Layout::dense(DType::kF32, {2, 3, 4}).strides, (Dims{12, 4, 1})); }

TEST(Layout, DenseLikeKeepsTheOrderInMemory) {
  const Layout split_heads{DType::kF32, {2, 3, 5, 8}, {360, 8, -72, 1}, {}};
  EXPECT_EQ(split_heads.dense_like({2, 3, 5, 4}).strides, (Dims{60, 4, 12, 1}));
  const Layout broadcast{DType::kF32, {2, 3, 5, 8}, {0, 0, 8, 1}, {}};
  EXPECT_EQ(broadcast.dense_like(broadcast.shape).strides, (Dims{120, 40, 8, 1}));
}

TEST(Layout, RefusesWhatItCannotHold) {
  EXPECT_THROW((Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
  EXPECT_THROW(Layout::dense(DType::kF32, {int64_t{1} << 40, int64_t{1} << 40}), ValueError);
}

}  // namespace
}  // namespace seqkern::test
