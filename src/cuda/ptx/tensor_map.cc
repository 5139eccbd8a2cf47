#include "cuda/ptx/tensor_map.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <string>

#include "cuda/ptx/encode_tensor_map.h"
#include "seqkern/error.h"

namespace seqkern::cuda::ptx {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int64_t kStrideLimit = int64_t{1} << 40;
// Coordinates are 32-bit and signed, and kernels add and subtract a few of them.
constexpr int64_t kSizeLimit = int64_t{1} << 29;

// Fetched through the runtime, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 driver_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  if (!function)
    throw BackendError("the CUDA driver has no cuTensorMapEncodeTiled, expected CUDA 12 or later");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Additions need the true type, and are all of floats. To a copy only the size matters.
CUtensorMapDataType map_type_of(DType dtype) {
  switch (size_of(dtype)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return dtype == DType::kBF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case 4: return dtype == DType::kF32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_INT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  }
}

}  // namespace

bool tma_can_address(const ConstHeadsView& view, const HeadsShape& shape) {
  const auto valid_size = [](int64_t size) { return size > 0 && size <= kSizeLimit; };
  const auto valid_stride = [&](int64_t stride) {
    return stride >= 0 && stride < kStrideLimit / view.element_size &&
           stride * view.element_size % kAlignment == 0;
  };
  return std::ranges::all_of(std::array{shape.batch, shape.heads, shape.tokens, shape.channels},
                             valid_size) &&
         std::ranges::all_of(std::array{view.batch_stride, view.head_stride, view.token_stride},
                             valid_stride) &&
         view.channel_stride == 1 && (view.token_stride != 0 || shape.tokens == 1) &&
         reinterpret_cast<uintptr_t>(view.data) % kAlignment == 0;
}

TensorMap make_tensor_map(const ConstHeadsView& view, const HeadsShape& shape, int box_tokens,
                          int64_t items_before) {
  // A broadcast dimension is described as one of size 1, whose stride is never used.
  const auto size = [](int64_t count, int64_t stride) {
    return static_cast<cuuint64_t>(stride != 0 ? count : 1);
  };
  const auto bytes = [&](int64_t stride) {
    return static_cast<cuuint64_t>(stride != 0 ? stride * view.element_size : kAlignment);
  };
  // A box wholly outside still touches the map's address, which must therefore be the view's. So a fifth
  // dimension leads back, by 2^30 batch strides: its own times 2^30 wraps around to minus those.
  constexpr uint64_t kWrappingStride = uint64_t{1} << 34;
  const int lap = items_before > 0 && view.batch_stride != 0 ? 1 << 30 : 0;
  const int batch_shift = lap > 0 ? lap - static_cast<int>(items_before) : 0;
  const std::array sizes{size(shape.channels, 1), size(shape.tokens, view.token_stride),
                         size(shape.heads, view.head_stride),
                         size(shape.batch + batch_shift, view.batch_stride), size(lap + 1, 1)};
  const std::array strides{bytes(view.token_stride), bytes(view.head_stride), bytes(view.batch_stride),
                           kWrappingStride - bytes(view.batch_stride) % kWrappingStride};
  return {encode_tensor_map(view.data, view.dtype, sizes, strides, box_tokens),
          view.batch_stride != 0 ? 1 : 0, view.head_stride != 0 ? 1 : 0, batch_shift, lap};
}

CUtensorMap encode_tensor_map(const void* data, DType dtype, std::span<const cuuint64_t> sizes,
                              std::span<const cuuint64_t> strides, int box_rows) {
  static const auto encode = driver_encoder();
  const std::array<cuuint32_t, 5> box{static_cast<cuuint32_t>(kSwizzleBytes / size_of(dtype)),
                                      static_cast<cuuint32_t>(box_rows), 1, 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult result =
      encode(&map, map_type_of(dtype), sizes.size(), const_cast<void*>(data), sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw BackendError("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  return map;
}

}  // namespace seqkern::cuda::ptx
