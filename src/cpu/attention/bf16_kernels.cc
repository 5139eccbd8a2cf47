// The kernels of AVX-512 BF16 and of AMX, compiled once for each. What gains nothing from bf16 products is
// left to the AVX-512 kernels.
#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/overlapped_softmax.h"
#include "cpu/longformer/longformer.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

#ifdef SEQKERN_SIMD_AMX
// Loading and storing sums is AMX's dearest step, so each pass is long in the dimension that most of its
// products sum over.
using ForwardTiles = OverlappedTiling<512>;
using BackwardTiles = Tiling<TileProducts, 4, 64>;
using LongForwardTiles = ForwardTiles;
using LongBackwardTiles = BackwardTiles;
#else
using ForwardTiles = Tiling<PairProducts, 4, 96>;
using BackwardTiles = ForwardTiles;
// Pairs halve the steps of a sum, so that long ones gain more than scores in the level 1 cache would.
using LongForwardTiles = Tiling<PairProducts, 4, 576>;
using LongBackwardTiles = Tiling<PairProducts, 8, 192>;
#endif

// With few keys they would only take memory, and with wide heads they would leave the level 2 cache.
bool suits_long_tiles(const AttentionInputs& inputs, int64_t fewest_keys) {
  return inputs.k_len >= fewest_keys && greater(inputs.head_dim, inputs.value_dim) <= 256;
}

}  // namespace

template <>
Kernel<AttentionProblem> select(const AttentionProblem& problem, const Threads& threads) {
  // Pairs round 8-bit values to bf16 once they are scaled.
  const bool is_too_coarse = problem.has_8_bit_keys() && problem.wants_exact_out();
  if (problem.dtype != DType::kBF16 || suits_decode(problem) || is_too_coarse)
    return avx512::select(problem, threads);
  constexpr const char* kName = SEQKERN_ISA_NAME "_forward";
  // The batch sets k_len, which may therefore choose only where both sizes make one tile and round alike.
  if (suits_long_tiles(problem, ForwardTiles::kTileKeys + 1))
    return kernel_of<TiledForward<LongForwardTiles>>(kName, problem, threads);
  return kernel_of<TiledForward<ForwardTiles>>(kName, problem, threads);
}

template <>
Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem& problem, const Threads& threads) {
  if (problem.dtype != DType::kBF16 || suits_decode(problem)) return avx512::select(problem, threads);
  constexpr const char* kName = SEQKERN_ISA_NAME "_backward";
  if (suits_long_tiles(problem, 192))
    return kernel_of<TiledBackward<LongBackwardTiles>>(kName, problem, threads);
  return kernel_of<TiledBackward<BackwardTiles>>(kName, problem, threads);
}

template <>
Kernel<LongformerProblem> select(const LongformerProblem& problem, const Threads& threads) {
  if (problem.ordinary.dtype != DType::kBF16) return avx512::select(problem, threads);
  using Job = Longformer<TiledForward<ForwardTiles>, LongformerProblem>;
  return kernel_of<Job>(SEQKERN_ISA_NAME "_longformer", problem, threads);
}

template <>
Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem& problem, const Threads& threads) {
  if (problem.ordinary.dtype != DType::kBF16) return avx512::select(problem, threads);
  using Job = Longformer<TiledBackward<BackwardTiles>, LongformerBackwardProblem>;
  return kernel_of<Job>(SEQKERN_ISA_NAME "_longformer_backward", problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
