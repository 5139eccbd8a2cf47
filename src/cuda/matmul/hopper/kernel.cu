#include "cuda/matmul/hopper/kernel.cuh"

#include "cuda/matmul/hopper/adder.cuh"
#include "cuda/matmul/hopper/writer.cuh"

namespace seqkern::cuda::matmul::hopper {
namespace {

template <int kWidth>
void launch_width(const Queue& queue, const Parameters& parameters) {
  if (parameters.keeps_out && parameters.product.out.dtype == DType::kF32)
    return launch_with<float, kWidth, Adder<kWidth>>(queue, parameters);
  if (is_floating(parameters.product.x_dtype))
    return launch_with<float, kWidth, Writer<float, kWidth>>(queue, parameters);
  launch_with<int32_t, kWidth, Writer<int32_t, kWidth>>(queue, parameters);
}

}  // namespace

void launch_kernel(const Queue& queue, const Parameters& parameters, int width) {
  (width == 128 ? launch_width<128> : launch_width<256>)(queue, parameters);
}

}  // namespace seqkern::cuda::matmul::hopper
