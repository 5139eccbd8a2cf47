// The kernels of an instruction set that multiplies in f32 and f64. Compiled once for each such set.
#include "cpu/attention/backward.h"
#include "cpu/attention/decode.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/merge.h"
#include "cpu/gemm/float_products.h"
#include "cpu/longformer/longformer.h"

namespace seqkern::cpu::SEQKERN_ISA {
namespace {

template <class Real>
using Forward = TiledForward<Tiling<FloatProducts<Real>, 4, 96>>;

// The backward holds two tiles at once, and two of its products sum over the panel, which must not be short.
template <class Real>
using Backward = TiledBackward<Tiling<FloatProducts<Real>, kMicroVectors == 2 ? 6 : 4, 48>>;

template <class Real>
using LongformerForward = Longformer<Forward<Real>, LongformerProblem>;

template <class Real>
using LongformerBackward = Longformer<Backward<Real>, LongformerBackwardProblem>;

template <template <class> class Job, class Problem>
Kernel<Problem> kernel_for(DType dtype, const char* name, const Problem& problem, const Threads& threads) {
  return dtype == DType::kF64 ? kernel_of<Job<double>>(name, problem, threads)
                              : kernel_of<Job<float>>(name, problem, threads);
}

}  // namespace

template <>
Kernel<AttentionProblem> select(const AttentionProblem& problem, const Threads& threads) {
  if (suits_decode(problem))
    return kernel_for<Decode>(problem.dtype, SEQKERN_ISA_NAME "_decode", problem, threads);
  return kernel_for<Forward>(problem.dtype, SEQKERN_ISA_NAME "_forward", problem, threads);
}

template <>
Kernel<AttentionBackwardProblem> select(const AttentionBackwardProblem& problem, const Threads& threads) {
  return kernel_for<Backward>(problem.dtype, SEQKERN_ISA_NAME "_backward", problem, threads);
}

template <>
Kernel<MergeAttentionProblem> select(const MergeAttentionProblem& problem, const Threads& threads) {
  return kernel_for<Merge>(problem.out.dtype, SEQKERN_ISA_NAME "_merge", problem, threads);
}

template <>
Kernel<LongformerProblem> select(const LongformerProblem& problem, const Threads& threads) {
  return kernel_for<LongformerForward>(problem.ordinary.dtype, SEQKERN_ISA_NAME "_longformer", problem,
                                       threads);
}

template <>
Kernel<LongformerBackwardProblem> select(const LongformerBackwardProblem& problem, const Threads& threads) {
  return kernel_for<LongformerBackward>(problem.ordinary.dtype, SEQKERN_ISA_NAME "_longformer_backward",
                                        problem, threads);
}

}  // namespace seqkern::cpu::SEQKERN_ISA
