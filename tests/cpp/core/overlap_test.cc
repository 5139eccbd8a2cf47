#include "core/overlap.h"

#include <gtest/gtest.h>

#include <set>

#include "support/array.h"

namespace seqkern::test {
namespace {

std::multiset<const char*> bytes_of(const ConstTensor& tensor) {
  std::multiset<const char*> bytes;
  const int64_t size = size_of(tensor.dtype);
  for (int64_t row = 0; row < tensor.size(0); ++row) {
    for (int64_t column = 0; column < tensor.size(1); ++column) {
      const char* first = static_cast<const char*>(tensor.data) +
                          (row * tensor.strides[0] + column * tensor.strides[1]) * size;
      for (int64_t byte = 0; byte < size; ++byte) bytes.insert(first + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  static std::array<int32_t, 256> memory;
  Random random(1);
  const auto draw = [&] {
    return ConstTensor(&memory[between(random, 120, 136)],
                       {one_of(random, {DType::kU8, DType::kF16, DType::kF32}),
                        {between(random, 0, 4), between(random, 1, 4)},
                        {between(random, -20, 20), between(random, -5, 5)},
                        {}});
  };
  for (int round = 0; round < 5000; ++round) {
    const ConstTensor a = draw();
    const ConstTensor b = draw();
    const auto in_a = bytes_of(a);
    const auto in_b = bytes_of(b);
    EXPECT_EQ(may_overlap(a, b),
              std::any_of(in_a.begin(), in_a.end(), [&](auto byte) { return in_b.contains(byte); }));
    const bool repeats = std::adjacent_find(in_a.begin(), in_a.end()) != in_a.end();
    EXPECT_TRUE(may_overlap_itself(a) || !repeats);
  }
}

TEST(Overlap, TellsTheSlicesOfALargePackedTensorApart) {
  static std::array<float, 1536> first_token;
  const Layout slice{DType::kF32, {64, 8, 100000, 64}, {int64_t{1536} * 100000, 64, 1536, 1}, {}};
  EXPECT_FALSE(may_overlap({first_token.data(), slice}, {&first_token[512], slice}));
  EXPECT_TRUE(may_overlap({first_token.data(), slice}, {&first_token[511], slice}));
  EXPECT_FALSE(may_overlap_itself(slice));
}

}  // namespace
}  // namespace seqkern::test
