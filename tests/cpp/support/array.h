// A tensor that owns its memory, with elements read and written as doubles.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "core/half.h"
#include "seqkern/tensor.h"

namespace seqkern::test {

using Random = std::mt19937_64;
using Index = std::array<int64_t, 4>;

inline int64_t between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % static_cast<uint64_t>(high - low + 1));
}

inline bool one_in(Random& random, int64_t count) { return between(random, 1, count) == 1; }

template <class T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

// Of rank 4 or less. It starts as all one bits, which is NaN in every floating type, as do its gaps.
class Array {
 public:
  Array(DType dtype, const Dims& shape) : layout_(Layout::dense(dtype, shape)) { allocate(); }

  // With its dimensions in any order in memory, some of them reversed or with gaps.
  Array(DType dtype, const Dims& shape, Random& random) : layout_(Layout::dense(dtype, shape)) {
    std::vector<int> order(shape.rank());
    std::iota(order.rbegin(), order.rend(), 0);
    std::shuffle(order.begin() + (one_in(random, 4) ? 0 : 1), order.end(), random);
    int64_t stride = one_in(random, 8) ? 2 : 1;
    for (const int axis : order) {
      layout_.strides[axis] = one_in(random, 10) ? -stride : stride;
      stride = stride * std::max<int64_t>(shape[axis], 1) + (one_in(random, 4) ? 1 : 0);
    }
    allocate();
  }

  Tensor tensor() { return {bytes_.data() + origin_, layout_}; }
  const Layout& layout() const { return layout_; }
  const std::vector<unsigned char>& bytes() const { return bytes_; }

  // Dimensions of size 1 broadcast.
  double operator[](const Index& index) const {
    double value = 0;
    with_type([&]<class T>(T element) {
      std::memcpy(&element, &bytes_[position(index)], sizeof(T));
      value = static_cast<double>(element);
    });
    return value;
  }

  void set(const Index& index, double value) {
    with_type([&]<class T>(T /*element*/) {
      using Source = std::conditional_t<std::is_class_v<T>, float, double>;
      const auto element = static_cast<T>(static_cast<Source>(value));
      std::memcpy(&bytes_[position(index)], &element, sizeof(T));
    });
  }

  void for_each(const std::function<void(const Index&)>& body) const {
    const auto size = [&](int axis) { return axis < layout_.rank() ? layout_.size(axis) : 1; };
    for (int64_t flat = 0; flat < size(0) * size(1) * size(2) * size(3); ++flat) {
      const int64_t row = flat / size(3);
      body({row / size(2) / size(1), row / size(2) % size(1), row % size(2), flat % size(3)});
    }
  }

  Array& fill(const std::function<double()>& next) {
    for_each([&](const Index& index) { set(index, next()); });
    return *this;
  }

  Array& fill_normal(Random& random) {
    std::normal_distribution<double> normal;
    return fill([&] { return normal(random); });
  }

 private:
  void allocate() {
    int64_t elements = 1;
    for (int axis = 0; axis < layout_.rank(); ++axis) {
      const int64_t reach = std::max<int64_t>(layout_.size(axis) - 1, 0) * layout_.strides[axis];
      elements += std::abs(reach);
      if (reach < 0) origin_ -= reach * size_of(layout_.dtype);
    }
    bytes_.assign(elements * size_of(layout_.dtype), 0xff);
  }

  int64_t position(const Index& index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < layout_.rank(); ++axis) {
      if (layout_.size(axis) > 1) offset += index[axis] * layout_.strides[axis];
    }
    return origin_ + offset * size_of(layout_.dtype);
  }

  template <class Body>
  void with_type(Body body) const {
    switch (layout_.dtype) {
      case DType::kBool: return body(bool{});
      case DType::kI8: return body(int8_t{});
      case DType::kU8: return body(uint8_t{});
      case DType::kI32: return body(int32_t{});
      case DType::kF16: return body(Float16{});
      case DType::kBF16: return body(BFloat16{});
      case DType::kF32: return body(float{});
      default: return body(double{});
    }
  }

  Layout layout_;
  int64_t origin_ = 0;
  std::vector<unsigned char> bytes_;
};

// max |found - expected| / max |expected|, or the absolute error where that maximum is below `floor`.
inline double relative_error(const Array& found, const Array& expected, double floor = 1e-4) {
  double error = 0;
  double largest = 0;
  expected.for_each([&](const Index& index) {
    if (std::isfinite(expected[index])) largest = std::max(largest, std::abs(expected[index]));
    if (found[index] == expected[index]) return;
    const double difference = std::abs(found[index] - expected[index]);
    error = std::max(error, std::isnan(difference) ? INFINITY : difference);
  });
  return largest < floor ? error : error / largest;
}

}  // namespace seqkern::test
