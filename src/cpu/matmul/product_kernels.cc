// Matmul on AVX-512 BF16 and on AMX, compiled once for each. What gains nothing from their products is left
// to the AVX-512 kernels.
#include "cpu/matmul/blocked.h"
#include "cpu/matmul/byte_products.h"
#include "cpu/matmul/few_rows.h"

namespace seqkern::cpu::SEQKERN_ISA {

template <>
Kernel<MatmulProblem> select(const MatmulProblem& problem, const Threads& threads) {
  constexpr const char* kName = SEQKERN_ISA_NAME "_matmul";
  const bool is_bf16 = problem.x_dtype == DType::kBF16 && problem.y_dtype == DType::kBF16;
#ifndef SEQKERN_SIMD_AMX
  if (is_bf16 && has_few_rows(problem, 1)) return few_rows_kernel<BFloat16Pairs>(problem, threads);
#endif
  const ProductKind kind = kind_of(problem);
  // Small matrices repay the packing once they fill a microkernel's tiles.
  const bool fills_tiles = lesser(lesser(problem.m.size, problem.n.size), problem.k.size) >= 32;
  if (kind != ProductKind::kBlocked && !fills_tiles) return avx512::select(problem, threads);
#ifdef SEQKERN_SIMD_AMX
  if (is_bf16) return kernel_of<BlockedProduct<TileEngine<BFloat16Pairs, BFloat16>>>(kName, problem, threads);
  if (problem.x_dtype == DType::kI8 && has_byte_tiles())
    return kernel_of<BlockedProduct<TileEngine<IntegerQuads, int8_t>>>(kName, problem, threads);
  if (problem.x_dtype == DType::kU8 && has_byte_tiles())
    return kernel_of<BlockedProduct<TileEngine<IntegerQuads, uint8_t>>>(kName, problem, threads);
#else
  if (is_bf16) return kernel_of<BlockedProduct<VectorEngine<BFloat16Pairs>>>(kName, problem, threads);
#endif
  return avx512::select(problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
