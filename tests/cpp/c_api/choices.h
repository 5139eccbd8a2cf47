#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>

namespace seqkern::test {

// Decisions from a fuzzer's bytes, and from a generator once those run out.
class Choices {
 public:
  explicit Choices(uint64_t seed, std::span<const uint8_t> bytes = {}) : random_(seed), bytes_(bytes) {}

  // For ranges of up to 256 numbers.
  int64_t between(int64_t low, int64_t high) {
    const uint64_t bits = used_ < bytes_.size() ? bytes_[used_++] : random_();
    return low + static_cast<int64_t>(bits % static_cast<uint64_t>(high - low + 1));
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

 private:
  std::mt19937_64 random_;
  std::span<const uint8_t> bytes_;
  size_t used_ = 0;
};

}  // namespace seqkern::test
