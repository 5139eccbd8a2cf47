// Copies between a tensor's elements, of any of softmax's types and any strides, and a matrix of Real.
#pragma once

#include "cpu/gemm/matrix.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/integers.h"
#include "cpu/simd/partial.h"
#include "cpu/softmax/functions.h"

namespace seqkern::cpu::SEQKERN_ISA {

// Lines of elements in a tensor.
struct Lines {
  std::byte* data;
  DType dtype;
  int64_t line_stride;
  int64_t stride;  // Within a line.
};

struct Extent {
  int64_t lines;
  int64_t count;  // In each line.
};

// Widest stands for f64. A result of that type has arithmetic of that type, but an operand need not.
template <class Widest, class Body>
SEQKERN_HOST_INLINE void with_element_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kI8: return body(int8_t{});
    case DType::kU8: return body(uint8_t{});
    case DType::kF16: return body(Float16{});
    case DType::kBF16: return body(BFloat16{});
    case DType::kF32: return body(float{});
    default: return body(Widest{});
  }
}

// Whether load_as and store_as convert a whole vector at once.
template <class Real, class Stored>
inline constexpr bool kConvertsVectors = std::is_same_v<Real, Stored> ||
                                         (std::is_same_v<Real, float> && sizeof(Stored) == 2);

template <class Real, class Stored>
SEQKERN_HOST_INLINE Vec<Real> load_elements(const Stored* source) {
  if constexpr (std::is_same_v<Real, float> && std::is_integral_v<Stored>) {
    const auto bytes = bits_as<I32>(load_widened(reinterpret_cast<const uint8_t*>(source)));
    return __builtin_convertvector(std::is_signed_v<Stored> ? (bytes ^ 128) - 128 : bytes, F32);
  } else if constexpr (kConvertsVectors<Real, Stored>) {
    return load_as<Real>(source);
  } else {
    Vec<Real> vector{};
    unroll<kLanes<Real>>([&](int lane) { vector[lane] = static_cast<Real>(source[lane]); });
    return vector;
  }
}

template <class Stored, class V>
SEQKERN_HOST_INLINE void store_elements(Stored* target, V vector) {
  using Real = Element<V>;
  if constexpr (std::is_integral_v<Stored> && std::is_same_v<Real, float>) {
    store_saturated(target, vector);
  } else if constexpr (std::is_integral_v<Stored>) {
    const V whole = round_to_even(vector);  // Narrowing first could make a tie of a near one.
    F32 floats{};
    unroll<kLanes<Real>>([&](int lane) { floats[lane] = static_cast<float>(whole[lane]); });
    Stored bytes[kLanes<float>];
    store_saturated(bytes, floats);
    __builtin_memcpy(target, bytes, kLanes<Real>);
  } else if constexpr (kConvertsVectors<Real, Stored>) {
    store_as(target, vector);
  } else {
    unroll<kLanes<Real>>([&](int lane) { target[lane] = Stored(static_cast<float>(vector[lane])); });
  }
}

// Calls body(line, index) so that vectors from those places cover the lines, none shorter than a vector.
template <class Real, class Body>
SEQKERN_HOST_INLINE void for_each_vector(Extent extent, Body body) {
  const int64_t last = extent.count - kLanes<Real>;
  if (extent.count <= 4 * kLanes<Real>) {
    for (int64_t index = 0; index < extent.count; index += kLanes<Real>) {
      for (int64_t line = 0; line < extent.lines; ++line) body(line, lesser(index, last));
    }
    return;
  }
  for (int64_t line = 0; line < extent.lines; ++line) {
    for (int64_t index = 0; index < last; index += kLanes<Real>) body(line, index);
    body(line, last);
  }
}

// Calls body(line, index) for each element, with the longer side in the inner loop.
template <class Body>
SEQKERN_HOST_INLINE void for_each_element(Extent extent, Body body) {
  if (extent.count >= extent.lines) {
    for (int64_t line = 0; line < extent.lines; ++line) {
#pragma GCC unroll 4
      for (int64_t index = 0; index < extent.count; ++index) body(line, index);
    }
  } else {
    for (int64_t index = 0; index < extent.count; ++index) {
#pragma GCC unroll 4
      for (int64_t line = 0; line < extent.lines; ++line) body(line, index);
    }
  }
}

template <class Real>
[[gnu::noinline, gnu::flatten]] void read_lines(Lines source, Extent extent, Matrix<Real> target) {
  with_element_type<double>(source.dtype, [=]<class Stored>(Stored) {
    const Matrix<const Stored> from{reinterpret_cast<const Stored*>(source.data), source.line_stride};
    if constexpr (kVectorBytes == 64 && sizeof(Stored) <= sizeof(Real)) {
      // AVX-512 has many lanes to fill, and masks that move part of a vector at no extra cost.
      if (extent.count < kLanes<Real> && source.stride == 1) {
        for (int64_t line = 0; line < extent.lines; ++line) {
          Staged<Stored> stored;
          Staged<Real> converted;
          read_partial(from[line], 1, extent.count, stored);
          store(converted, load_elements<Real>(stored));
          write_partial(converted, extent.count, target[line], 1);
        }
        return;
      }
    }
    if (extent.count < kLanes<Real> || (source.stride != 0 && source.stride != 1)) {
      for_each_element(extent, [&](int64_t line, int64_t index) {
        target(line, index) = static_cast<Real>(from(line, index * source.stride));
      });
    } else if (source.stride == 0) {
      for (int64_t line = 0; line < extent.lines; ++line) {
        const Vec<Real> same = splat(static_cast<Real>(*from[line]));
        for_each_vector<Real>({1, extent.count},
                              [&](int64_t /*line*/, int64_t index) { store(target[line] + index, same); });
      }
    } else {
      for_each_vector<Real>(extent, [&](int64_t line, int64_t index) {
        store(target[line] + index, load_elements<Real>(from[line] + index));
      });
    }
  });
}

// May read the source up to a vector past each line.
template <class Real>
[[gnu::noinline, gnu::flatten]] void write_lines(Matrix<Real> source, Extent extent, Lines target) {
  with_element_type<Real>(target.dtype, [=]<class Stored>(Stored) {
    const Matrix<Stored> to{reinterpret_cast<Stored*>(target.data), target.line_stride};
    if (target.stride == 1 && extent.count >= kLanes<Real>) {
      for_each_vector<Real>(extent, [&](int64_t line, int64_t index) {
        store_elements(to[line] + index, load(source[line] + index));
      });
      return;
    }
    if constexpr (std::is_same_v<Real, Stored>) {
      if (target.stride != 1) {
        return for_each_element(extent, [&](int64_t line, int64_t index) {
          to(line, index * target.stride) = source(line, index);
        });
      }
    }
    for (int64_t line = 0; line < extent.lines; ++line) {
      for (int64_t index = 0; index < extent.count; index += kLanes<Real>) {
        Staged<Stored> stored = {};
        store_elements(stored, load(source[line] + index));
        write_partial(stored, lesser(extent.count - index, kLanes<Real>), to[line] + index * target.stride,
                      target.stride);
      }
    }
  });
}

// Zero is all zero bits in every type.
inline void clear_lines(Lines target, Extent extent) {
  const int64_t size = size_of(target.dtype);
  const int64_t run = target.stride == 1 ? extent.count : 1;
  for (int64_t line = 0; line < extent.lines; ++line) {
    for (int64_t index = 0; index < extent.count; index += run) {
      __builtin_memset(target.data + (line * target.line_stride + index * target.stride) * size, 0,
                       run * size);
    }
  }
}

}  // namespace seqkern::cpu::SEQKERN_ISA
