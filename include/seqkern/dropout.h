#pragma once

#include <cstdint>

namespace seqkern {

/// A number, or the address of one on the context's device. The latter is read each time a kernel runs, so
/// that a plan or a captured graph sees it change.
template <class T>
struct Scalar {
  T value{};
  const T* address = nullptr;

  Scalar() = default;
  constexpr Scalar(T number) : value(number) {}
  static constexpr Scalar at(const T* location) {
    Scalar scalar;
    scalar.address = location;
    return scalar;
  }
};

/// Drops each element with probability p. The mask follows from p, seed and offset alone (by Philox-4x32),
/// and is the same on every back end.
struct Dropout {
  Scalar<float> p = {};
  Scalar<uint64_t> seed = {};
  Scalar<uint64_t> offset = {};
};

}  // namespace seqkern
