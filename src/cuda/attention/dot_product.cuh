// Dot products of 16-bit elements as they lie in registers.
#pragma once

#include <cstdint>

#include "cuda/pairs.cuh"

namespace seqkern::cuda {

template <class T>
__device__ __forceinline__ float dot(uint32_t first_pair, uint32_t second_pair) {
  const float2 x = unpack<T>(first_pair);
  const float2 y = unpack<T>(second_pair);
  return x.x * y.x + x.y * y.y;
}

template <class T>
__device__ __forceinline__ float dot(const uint4& a, const uint4& b) {
  return dot<T>(a.x, b.x) + dot<T>(a.y, b.y) + dot<T>(a.z, b.z) + dot<T>(a.w, b.w);
}

}  // namespace seqkern::cuda
