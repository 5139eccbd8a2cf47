#include "cuda/softmax/kernels.cuh"

namespace seqkern::cuda::softmax {

template Kernels kernels_for<SoftmaxProblem, DType::kF16>();
template Kernels kernels_for<SoftmaxBackwardProblem, DType::kF16>();

}  // namespace seqkern::cuda::softmax
