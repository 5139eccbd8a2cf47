// cuBLASLt, loaded when it is first wanted. Without it our own kernels serve every product.
#pragma once

#include <cublasLt.h>

namespace seqkern::cuda::matmul {

struct Cublas {
  cublasLtHandle_t handle;
  decltype(&cublasLtMatmulDescInit_internal) init_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatrixLayoutInit_internal) init_layout;
  decltype(&cublasLtMatrixLayoutSetAttribute) set_layout;
  decltype(&cublasLtMatmulPreferenceInit_internal) init_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
  decltype(&cublasLtMatmulAlgoGetHeuristic) choose_algorithm;
  decltype(&cublasLtMatmul) multiply;
  decltype(&cublasLtGetStatusString) describe;

  // Throws std::bad_alloc or a BackendError.
  void check(cublasStatus_t status) const;
};

// For the current context, which its handle belongs to. Null if the library is not installed.
const Cublas* find_cublas();

}  // namespace seqkern::cuda::matmul
