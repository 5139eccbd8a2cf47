#pragma once

#include "cuda/softmax/backward.cuh"
#include "cuda/softmax/forward.cuh"

namespace seqkern::cuda::softmax {

template <class Problem, DType kType>
Kernels kernels_for() {
  using Along = Format<kType, false>;
  using Across = Format<kType, true>;
  const auto erased = [](auto... kernels) { return Kernels{reinterpret_cast<const void*>(kernels)...}; };
  if constexpr (std::is_same_v<Problem, SoftmaxProblem>) {
    return erased(forward<Along>, forward<Across>, merge_forward_parts<typename Along::Real>);
  } else {
    return erased(backward<Along>, backward<Across>, merge_backward_parts<typename Along::Real>);
  }
}

}  // namespace seqkern::cuda::softmax
