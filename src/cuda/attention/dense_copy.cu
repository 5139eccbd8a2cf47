#include "cuda/attention/dense_copy.h"
#include "cuda/element.cuh"
#include "cuda/launch.cuh"

namespace seqkern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerBlock = 64;

__global__ void __launch_bounds__(kThreads)
    copy_kernel(ConstHeadsView source, DenseCopy::Shape shape, VectorView scale, void* copy, DType dtype) {
  const int64_t runs = ceil_div(shape.tokens, kTokensPerBlock);
  for (int64_t block = blockIdx.x; block < shape.batch * shape.heads * runs; block += gridDim.x) {
    const int64_t matrix = block / runs;
    const int64_t first = block % runs * kTokensPerBlock;
    const int tokens = lesser(shape.tokens - first, kTokensPerBlock);
    const int64_t from = source.offset(matrix / shape.heads, matrix % shape.heads, first);
    const int64_t to = (matrix * shape.tokens + first) * shape.channels;
    for (int64_t channel = threadIdx.x % kWarpSize; channel < shape.channels; channel += kWarpSize) {
      const float factor = scale ? static_cast<float>(scale.real(channel)) : 1.F;
      constexpr int kWarps = kThreads / kWarpSize;
      float values[kTokensPerBlock / kWarps];
#pragma unroll
      for (int index = 0; index < kTokensPerBlock / kWarps; ++index) {
        const int token = min(index * kWarps + static_cast<int>(threadIdx.x) / kWarpSize, tokens - 1);
        values[index] = load(source, from + source.offset(0, 0, token, channel)) * factor;
      }
#pragma unroll
      for (int index = 0; index < kTokensPerBlock / kWarps; ++index) {
        const int token = index * kWarps + threadIdx.x / kWarpSize;
        if (token < tokens) store_element(copy, dtype, to + token * shape.channels + channel, values[index]);
      }
    }
  }
}

}  // namespace

DenseCopy::DenseCopy(WorkspaceCarver& carver, const AttentionInputs& inputs, const ConstHeadsView& source,
                     int64_t channels, DType dtype)
    : source_(source),
      shape_{stored_items(inputs), inputs.q_heads, inputs.q_len, channels},
      memory_(carver.take<std::byte>(inputs.total_queries() * inputs.q_heads, channels * size_of(dtype))) {
  alignas(kWorkspaceAlignment) static constexpr std::byte kPlaceholder{};
  const Dims sizes{shape_.batch, shape_.heads, shape_.tokens, channels};
  copy_ = heads_view(ConstTensor(memory_ ? memory_ : &kPlaceholder, dtype, sizes));
  if (inputs.packing) copy_.batch_stride = copy_.token_stride;
}

void DenseCopy::write(const Queue& queue, const VectorView& channel_scale) const {
  const int64_t blocks = shape_.batch * shape_.heads * ceil_div(shape_.tokens, kTokensPerBlock);
  launch(queue, copy_kernel, {blocks, kThreads}, source_, shape_, channel_scale, memory_, copy_.dtype);
}

}  // namespace seqkern::cuda
