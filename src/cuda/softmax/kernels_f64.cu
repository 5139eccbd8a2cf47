#include "cuda/softmax/kernels.cuh"

namespace seqkern::cuda::softmax {

template Kernels kernels_for<SoftmaxProblem, DType::kF64>();
template Kernels kernels_for<SoftmaxBackwardProblem, DType::kF64>();

}  // namespace seqkern::cuda::softmax
