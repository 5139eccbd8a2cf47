// The vector types of the instruction set that this file is being compiled for.
//
// Kernels are compiled once per instruction set, with SEQKERN_ISA naming it, and live in the namespace of
// that name. They call nothing outside it that the compiler might emit out of line, such as most of the
// standard library: the linker keeps one copy of such a function, and could keep one that the machine cannot
// run. A test checks this.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/inline.h"

namespace seqkern::cpu::SEQKERN_ISA {

#if defined(SEQKERN_SIMD_AVX512)
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(SEQKERN_SIMD_AVX2)
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(SEQKERN_SIMD_NEON)
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

template <class T>
inline constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};

// Has the operators of T, lane by lane. A comparison gives a vector of 0 and -1, which `?:` accepts.
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::Type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

// Signed integers as wide as V's elements: what a comparison gives.
template <class V>
using BitsOf = decltype(V{} < 0);

using F32 = Vec<float>;
using F64 = Vec<double>;
using U32 = Vec<uint32_t>;
using I32 = Vec<int32_t>;

template <class T>
inline constexpr T kInfinity = __builtin_inff();

template <class T>
inline constexpr T kNotANumber = __builtin_nanf("");

// Of a number, or of each lane.
template <class V>
SEQKERN_HOST_INLINE auto is_nan(V x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class T>
SEQKERN_HOST_INLINE Vec<T> load(const T* source) {
  Vec<T> vector;
  __builtin_memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <class T>
SEQKERN_HOST_INLINE void store(T* target, Vec<T> vector) {
  // Unlike memcpy, this type tells the compiler that only elements of type T can change.
  using Unaligned [[gnu::vector_size(kVectorBytes), gnu::aligned(alignof(T))]] = T;
  *reinterpret_cast<Unaligned*>(target) = vector;
}

template <class T>
SEQKERN_HOST_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Subtracting zero changes nothing, not even -0, and so costs nothing.
}

// Calls body(0) to body(kCount - 1) with constants, so that arrays indexed by them can live in registers.
template <int kCount, class Body>
SEQKERN_HOST_INLINE void unroll(Body body) {
#pragma GCC unroll 32
  for (int index = 0; index < kCount; ++index) body(index);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
