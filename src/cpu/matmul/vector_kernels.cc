// Matmul on the vector registers. Compiled once for each instruction set that has vectors of its own.
#include "cpu/matmul/blocked.h"
#include "cpu/matmul/byte_products.h"
#include "cpu/matmul/few_rows.h"
#include "cpu/matmul/small.h"
#include "cpu/matmul/thin.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

template <class Encoding>
Kernel<MatmulProblem> blocked_kernel(const MatmulProblem& problem, const Threads& threads) {
#if defined(SEQKERN_SIMD_AVX512) || defined(SEQKERN_SIMD_NEON)
  if (std::is_same_v<Encoding, IntegerPairs> && has_byte_products()) {
    constexpr const char* kName = SEQKERN_ISA_NAME "_matmul_bytes";
    return (problem.x_dtype == DType::kI8) == std::is_signed_v<LeftQuadByte>
               ? kernel_of<BlockedProduct<VectorEngine<VectorQuads>>>(kName, problem, threads)
               : kernel_of<BlockedProduct<FlippingEngine>>(kName, problem, threads);
  }
#endif
  return kernel_of<BlockedProduct<VectorEngine<Encoding>>>(SEQKERN_ISA_NAME "_matmul", problem, threads);
}

template <class Encoding>
Kernel<MatmulProblem> kernel_in(const MatmulProblem& problem, const Threads& threads) {
  if constexpr (std::is_floating_point_v<typename Encoding::Sum>) {
    // The thin kernel reads longer stretches of y for one row, and converts 16-bit elements in registers.
    const int64_t least_rows = size_of(problem.y_dtype) == 2 ? kMostThinRows + 1 : 2;
    if (has_few_rows(problem, least_rows)) return few_rows_kernel<Encoding>(problem, threads);
  }
  switch (kind_of(problem)) {
    case ProductKind::kSmall:
      return kernel_of<SmallProducts<Encoding>>(SEQKERN_ISA_NAME "_matmul_small", problem, threads);
    case ProductKind::kThin:
      return kernel_of<ThinProduct<Encoding>>(SEQKERN_ISA_NAME "_matmul_thin", problem, threads);
    default: return blocked_kernel<Encoding>(problem, threads);
  }
}

}  // namespace

template <>
Kernel<MatmulProblem> select(const MatmulProblem& problem, const Threads& threads) {
  if (problem.y_dtype == DType::kI8) return kernel_in<IntegerPairs>(problem, threads);
  if (problem.y_dtype == DType::kF64) return kernel_in<Floats<double>>(problem, threads);
  return kernel_in<Floats<float>>(problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
