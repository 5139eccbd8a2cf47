#include "cuda/softmax/kernels.cuh"

namespace seqkern::cuda::softmax {

template Kernels kernels_for<SoftmaxProblem, DType::kBF16>();
template Kernels kernels_for<SoftmaxBackwardProblem, DType::kBF16>();

}  // namespace seqkern::cuda::softmax
