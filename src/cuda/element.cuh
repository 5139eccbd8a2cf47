// Single elements of any floating type, for code in which a branch on the type costs nothing.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/views.h"

namespace seqkern::cuda {

// For f32, f16 and bf16.
__device__ __forceinline__ float element_of(uint32_t bits, DType dtype) {
  const float unless_f16 = __uint_as_float(dtype == DType::kF32 ? bits : bits << 16);
  return dtype == DType::kF16 ? __half2float(__ushort_as_half(bits)) : unless_f16;
}

__device__ __forceinline__ float load_element(const void* data, DType dtype, int64_t offset) {
  return element_of(dtype == DType::kF32 ? static_cast<const uint32_t*>(data)[offset]
                                         : static_cast<const uint16_t*>(data)[offset],
                    dtype);
}

__device__ __forceinline__ float rounded_to(DType dtype, float value) {
  if (dtype == DType::kF32) return value;
  return dtype == DType::kF16 ? __half2float(__float2half_rn(value))
                              : __bfloat162float(__float2bfloat16_rn(value));
}

__device__ __forceinline__ void store_element(void* data, DType dtype, int64_t offset, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(data)[offset] = value;
  } else {
    static_cast<uint16_t*>(data)[offset] = dtype == DType::kF16
                                               ? __half_as_ushort(__float2half_rn(value))
                                               : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

template <class Void>
__device__ __forceinline__ float load(const BasicHeadsView<Void>& view, int64_t offset) {
  return load_element(view.data, view.dtype, offset);
}

__device__ __forceinline__ void store(const HeadsView& view, int64_t offset, float value) {
  store_element(view.data, view.dtype, offset, value);
}

}  // namespace seqkern::cuda
