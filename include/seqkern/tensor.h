// Tensors are strided views of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <type_traits>

#include "seqkern/export.h"

namespace seqkern {

enum class DType : uint8_t {
  kBool,
  kI8,
  kU8,
  kI16,
  kU16,
  kI32,
  kU32,
  kI64,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kF8E4M3  ///< The OCP's e4m3, which has no infinity. Only attention's keys and values may have it.
};

struct DTypeTraits {
  enum class Kind : uint8_t { kUnknown, kBoolean, kInteger, kFloating, kStorageOnly };

  Kind kind = Kind::kUnknown;
  uint8_t bytes = 0;
  const char* name = "an unknown type";
};

/// The one table of types. Its switch has no default, so that the compiler asks for the row of a new type.
[[gnu::always_inline]] constexpr DTypeTraits traits_of(DType dtype) {
  using Kind = DTypeTraits::Kind;
  switch (dtype) {
    case DType::kBool: return {Kind::kBoolean, 1, "bool"};
    case DType::kI8: return {Kind::kInteger, 1, "int8"};
    case DType::kU8: return {Kind::kInteger, 1, "uint8"};
    case DType::kI16: return {Kind::kInteger, 2, "int16"};
    case DType::kU16: return {Kind::kInteger, 2, "uint16"};
    case DType::kI32: return {Kind::kInteger, 4, "int32"};
    case DType::kU32: return {Kind::kInteger, 4, "uint32"};
    case DType::kI64: return {Kind::kInteger, 8, "int64"};
    case DType::kU64: return {Kind::kInteger, 8, "uint64"};
    case DType::kF16: return {Kind::kFloating, 2, "float16"};
    case DType::kBF16: return {Kind::kFloating, 2, "bfloat16"};
    case DType::kF32: return {Kind::kFloating, 4, "float32"};
    case DType::kF64: return {Kind::kFloating, 8, "float64"};
    case DType::kF8E4M3: return {Kind::kStorageOnly, 1, "float8_e4m3fn"};
  }
  return {};
}

constexpr bool is_known(DType dtype) { return traits_of(dtype).kind != DTypeTraits::Kind::kUnknown; }
constexpr bool is_floating(DType dtype) { return traits_of(dtype).kind == DTypeTraits::Kind::kFloating; }
constexpr bool is_integer(DType dtype) { return traits_of(dtype).kind == DTypeTraits::Kind::kInteger; }

/// Bytes per element.
[[gnu::always_inline]] constexpr int64_t size_of(DType dtype) { return traits_of(dtype).bytes; }

/// The type of sums over `dtype`, and so of its log-sum-exp.
constexpr DType accumulator_of(DType dtype) { return dtype == DType::kF64 ? DType::kF64 : DType::kF32; }

enum class DeviceType : uint8_t { kCpu, kCuda, kOpenCl };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 8;

/// One number per dimension: a shape or its strides. More than kMaxRank of them is a ValueError.
class SEQKERN_API Dims {
 public:
  Dims() = default;
  explicit Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// All of a tensor but its address. Strides count elements, and may be zero or negative.
struct SEQKERN_API Layout {
  DType dtype = DType::kF32;
  Dims shape;
  Dims strides;
  Device device;

  /// Row-major and without gaps.
  static Layout dense(DType dtype, const Dims& shape, Device device = {});

  /// A layout of `new_shape` without gaps whose dimensions lie in memory in the same order as these.
  Layout dense_like(const Dims& new_shape) const;

  /// The same elements in row-major order under another shape, in which 0 keeps the size of that axis and one
  /// -1 is inferred. A ValueError if that would need a copy.
  Layout reshape(const Dims& new_shape) const;

  /// Axis i of the result is axes[i] of this. Negative axes count from the end.
  Layout permute(const Dims& axes) const;

  int rank() const { return shape.rank(); }
  int64_t size(int axis) const { return shape[axis]; }
  bool empty() const;
  bool operator==(const Layout&) const = default;
};

template <class Void>
struct BasicTensor : Layout {
  Void* data = nullptr;  ///< The element whose indices are all zero.

  BasicTensor() = default;
  BasicTensor(Void* address, const Layout& layout) : Layout(layout), data(address) {}

  /// A row-major tensor on the host.
  BasicTensor(Void* address, DType type, const Dims& sizes) : BasicTensor(address, dense(type, sizes)) {}

  /// A writable tensor may stand wherever a read-only one is asked for.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  BasicTensor(const BasicTensor<Other>& other) : Layout(other), data(other.data) {}

  BasicTensor reshape(const Dims& new_shape) const { return {data, Layout::reshape(new_shape)}; }
  BasicTensor permute(const Dims& axes) const { return {data, Layout::permute(axes)}; }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

SEQKERN_API std::ostream& operator<<(std::ostream& stream, DType dtype);
SEQKERN_API std::ostream& operator<<(std::ostream& stream, Device device);
SEQKERN_API std::ostream& operator<<(std::ostream& stream, const Dims& dims);

}  // namespace seqkern
