#include "cuda/matmul/cublas_library.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <new>
#include <string>

#include "core/checker.h"
#include "cuda/runtime.h"

namespace seqkern::cuda::matmul {
namespace {

Cublas open_cublas(void* library) {
#define SEQKERN_FUNCTION(name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))
  Cublas cublas{nullptr,
                SEQKERN_FUNCTION(cublasLtMatmulDescInit_internal),
                SEQKERN_FUNCTION(cublasLtMatmulDescSetAttribute),
                SEQKERN_FUNCTION(cublasLtMatrixLayoutInit_internal),
                SEQKERN_FUNCTION(cublasLtMatrixLayoutSetAttribute),
                SEQKERN_FUNCTION(cublasLtMatmulPreferenceInit_internal),
                SEQKERN_FUNCTION(cublasLtMatmulPreferenceSetAttribute),
                SEQKERN_FUNCTION(cublasLtMatmulAlgoGetHeuristic),
                SEQKERN_FUNCTION(cublasLtMatmul),
                SEQKERN_FUNCTION(cublasLtGetStatusString)};
  // Making a handle may allocate, which a graph capture on this thread would otherwise forbid.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing graph capture");
  const cublasStatus_t status = SEQKERN_FUNCTION(cublasLtCreate)(&cublas.handle);
  cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring graph capture");
#undef SEQKERN_FUNCTION
  cublas.check(status);
  return cublas;
}

}  // namespace

void Cublas::check(cublasStatus_t status) const {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  if (status != CUBLAS_STATUS_SUCCESS)
    Checker{"matmul"}.fail<BackendError>("cuBLASLt failed: ", describe(status));
}

const Cublas* find_cublas() {
  // This finds the copy that PyTorch has loaded, or one on the run path, which includes pip's folders.
  static void* const library =
      dlopen(("libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR)).c_str(), RTLD_LAZY);
  if (!library) return nullptr;
  static std::mutex mutex;
  static std::map<uint64_t, Cublas> opened;
  const uint64_t context = current_context_id();
  const std::lock_guard lock(mutex);
  const auto found = opened.find(context);
  return &(found != opened.end() ? found : opened.emplace(context, open_cublas(library)).first)->second;
}

}  // namespace seqkern::cuda::matmul
