#include "cuda/softmax/kernels.cuh"

namespace seqkern::cuda::softmax {

template Kernels kernels_for<SoftmaxProblem, DType::kF32>();
template Kernels kernels_for<SoftmaxBackwardProblem, DType::kF32>();

}  // namespace seqkern::cuda::softmax
